"""Every job, by the words of its command. A job's module is imported only when it runs."""

import pkgutil
from typing import Any, NamedTuple

from t5_finetune.settings import jobs
from t5_finetune.settings.base import Settings


class Job(NamedTuple):
    settings: type[Settings]
    function: str  # as module:name within this package

    def run(self, settings: Settings, **options: Any) -> Any:
        return pkgutil.resolve_name(f"t5_finetune.jobs.{self.function}")(settings, **options)


JOBS = {
    "finetune": Job(jobs.Finetune, "finetune:finetune"),
    "pretrain": Job(jobs.Pretrain, "pretrain:pretrain"),
    "generate": Job(jobs.Generate, "generate:generate"),
    "evaluate": Job(jobs.Evaluate, "evaluate:evaluate"),
    "serve": Job(jobs.Serve, "serve:serve"),
    "inspect": Job(jobs.Inspect, "inspect:inspect"),
    "compare": Job(jobs.Compare, "compare:compare"),
    "pseudo-summaries": Job(jobs.PseudoSummaries, "pseudo_summaries:write_pseudo_summaries"),
    "vocab prune": Job(jobs.Prune, "convert:prune"),
    "vocab transfer": Job(jobs.Transfer, "convert:transfer"),
    "export": Job(jobs.Export, "convert:export"),
    "selftest": Job(jobs.Selftest, "selftest:selftest"),
    "probe": Job(jobs.Probe, "probe:probe"),
}
