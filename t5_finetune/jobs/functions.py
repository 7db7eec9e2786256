"""Each command as a function. Its flags are the keywords, and `config` takes one TOML file or several."""

from os import PathLike
from typing import TYPE_CHECKING, Any

from t5_finetune.jobs.catalog import JOBS
from t5_finetune.settings.config import layered
from t5_finetune.settings.keywords import naming_keywords

if TYPE_CHECKING:
    from t5_finetune.jobs.compare import Comparison
    from t5_finetune.jobs.convert import Converted, Exported
    from t5_finetune.jobs.evaluate import Evaluation
    from t5_finetune.jobs.generate import Predictions
    from t5_finetune.jobs.inspect import Inspection
    from t5_finetune.jobs.probe import Probed
    from t5_finetune.jobs.pseudo_summaries import CorpusPairs
    from t5_finetune.jobs.selftest import Checked
    from t5_finetune.jobs.session import TrainedRun


@naming_keywords()
def _call(command: str, keywords: dict[str, Any]) -> Any:
    job = JOBS[command]
    configs = keywords.pop("config", None) or []
    return job.run(layered(job.settings, configs, keywords))


def finetune(**keywords: Any) -> "TrainedRun":
    """Fine-tune `model` on `train`, or resume. Data is a path, pairs, a DataFrame, a data set, or a list of these."""
    return _call("finetune", keywords)


def pretrain(**keywords: Any) -> "TrainedRun":
    """Pretrain `model` on `corpus`, or resume. A corpus is paths, or a DataFrame or data set with a text column."""
    return _call("pretrain", keywords)


def generate(**keywords: Any) -> "Predictions":
    """The outputs of `model` for `text`, a string or a list; or for `input`, a file or a table."""
    return _call("generate", keywords)


def evaluate(**keywords: Any) -> "Evaluation":
    """Score `model`, or `predictions` (a file or a list), against `data`."""
    return _call("evaluate", keywords)


def serve(**keywords: Any) -> None:
    """Serve `model` over HTTP, until SIGTERM or Ctrl-C."""
    _call("serve", keywords)


def inspect(file: Any, **keywords: Any) -> "Inspection":
    """What a run would read from a file, or from data in memory."""
    return _call("inspect", keywords | {"file": file})


def compare(*runs: "str | PathLike | TrainedRun", **keywords: Any) -> "Comparison":
    """Put runs side by side, and write a page with their curves."""
    return _call("compare", {"runs": [getattr(run, "folder", run) for run in runs]} | keywords)


def write_pseudo_summaries(**keywords: Any) -> "CorpusPairs":
    """The pairs that pretraining makes of `corpus`, written to `output` or streamed."""
    return _call("pseudo-summaries", keywords)


def prune_vocab(**keywords: Any) -> "Converted":
    """Cut the vocabulary of `model` down to what `corpus` and `train` need, into the folder `output`."""
    return _call("vocab prune", keywords)


def transfer_vocab(**keywords: Any) -> "Converted":
    """Move `model` to the word vocabulary `vocab`, into the folder `output`."""
    return _call("vocab transfer", keywords)


def export(**keywords: Any) -> "Exported":
    """Write `model` in another `format`, into the folder `output`."""
    return _call("export", keywords)


def selftest(**keywords: Any) -> "Checked":
    """Check this machine's GPUs against its CPU. Print the result for a bug report."""
    return _call("selftest", keywords)


def probe(**keywords: Any) -> "Probed":
    """Measure each way to fit `model` on this machine, and write the fastest as a config."""
    return _call("probe", keywords)
