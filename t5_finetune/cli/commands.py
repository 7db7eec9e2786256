"""The commands, and the job that each one runs."""

from t5_finetune.settings.base import Settings
from t5_finetune.settings.jobs import (
    Evaluate,
    Export,
    Finetune,
    Generate,
    Inspect,
    Pretrain,
    Probe,
    Prune,
    PseudoSummaries,
    Transfer,
)

# The words of each command, its flags, and its function as module:name within `jobs`.
COMMANDS: dict[str, tuple[type[Settings], str]] = {
    "finetune": (Finetune, "finetune:finetune"),
    "pretrain": (Pretrain, "pretrain:pretrain"),
    "generate": (Generate, "generate:generate"),
    "evaluate": (Evaluate, "evaluate:evaluate"),
    "inspect": (Inspect, "data:inspect"),
    "pseudo-summaries": (PseudoSummaries, "data:write_pseudo_summaries"),
    "vocab prune": (Prune, "convert:prune"),
    "vocab transfer": (Transfer, "convert:transfer"),
    "export": (Export, "convert:export"),
    "probe": (Probe, "probe:probe"),
}
