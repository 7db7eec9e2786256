"""Pretraining."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from t5_finetune.console import excerpt, say
from t5_finetune.errors import UserError
from t5_finetune.feed.corpus_feed import TASK_CHARACTERS, CorpusFeed, Objective
from t5_finetune.feed.encoded import Encoder
from t5_finetune.feed.survey import SIDES, check_unknown, describe_lengths
from t5_finetune.jobs.session import (
    Plan,
    Session,
    TrainedRun,
    demo_file,
    filled_in,
    open_session,
    result_of,
    stored_folder,
    with_stored_command,
)
from t5_finetune.runs import identity
from t5_finetune.runs.folder import RunFolder
from t5_finetune.runs.record import BadLine, RunRecord
from t5_finetune.runs.validation import Task, Validation
from t5_finetune.settings.data import CorpusReading, Input
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.jobs import Pretrain
from t5_finetune.settings.vocabulary import NewTokens
from t5_finetune.text.reading.corpus import Corpus
from t5_finetune.text.tokenizers.adapt import adapt_to_corpus, commonest_missing
from t5_finetune.text.tokenizers.base import Tokenizer

_DEMO = {"model": "tiny", "batch_size": 8, "epochs": 4, "learning_rate": 3e-3, "validate_first": True}
_EPOCHS = 1


def _check(settings: Pretrain) -> None:
    if settings.best_by not in (None, "loss", "token_accuracy"):
        raise UserError("Pretraining validates by loss and token_accuracy only. Choose one of them for --best-by.")
    if settings.prefix:
        raise UserError("--prefix is for fine-tuning.")
    if settings.schedule in ("linear", "cosine") and not settings.max_steps:
        raise UserError(
            f"The {settings.schedule} schedule needs --max-steps: a corpus's length is not known beforehand."
        )


def _is_mended(corpus: Corpus, record: RunRecord) -> bool:
    """Whether the corpus is the run's up to the bad line at which that stopped."""
    bad = record.bad_line
    return bad is not None and corpus.fingerprint_before(bad.file, bad.line) == bad.before


def _documents(corpus: Corpus) -> Iterator[str]:
    for window in corpus.windows(TASK_CHARACTERS):
        yield from window.documents


def _tokenizer(session: Session, settings: Pretrain, corpus: Corpus) -> Tokenizer:
    sentinels = settings.objective == "span-corruption"

    def adapt(tokenizer: Tokenizer) -> Tokenizer:
        options: dict[str, Any] = NewTokens.of(settings).model_dump() | {"max_unknown": settings.max_unknown}
        return adapt_to_corpus(tokenizer, _documents(corpus), sentinels=sentinels, **options)

    tokenizer = session.tokenizer(partial(_documents, corpus), adapt)
    if sentinels and not tokenizer.sentinel_ids:
        raise UserError("Span corruption needs sentinel tokens, and this vocabulary has no [unused] slots for them.")
    return tokenizer


def _plan(session: Session, settings: Pretrain, corpus: Corpus, tokenizer: Tokenizer) -> Plan:
    objective = Objective(settings.objective, Encoder.of(tokenizer, settings))
    feed = CorpusFeed(corpus, objective, settings.batch_size, settings.seed, settings.workers, session.cluster)
    missing = partial(commonest_missing, tokenizer, _documents(corpus))
    say(f"Held out: {len(feed.validation):,} pairs.")
    for side, ids in zip(SIDES, feed.validation[0], strict=True):
        say(f"  {side}, such as: {excerpt(tokenizer.decode(ids), 70)}")
        say(f"          {describe_lengths(feed.figures[side])}")
        check_unknown(feed.figures[side]["unknown"], settings.max_unknown, "the corpus", missing)
    return Plan(
        feed,
        Validation([Task("corpus", feed.validation)]),
        Input(max_source_length=settings.max_source_length),
        Decoding(max_length=settings.max_target_length),
        {"corpus": corpus.fingerprint},
        corpus.fingerprint,
        [{"file": "The held-out pairs", "role": "valid", "rows": len(feed.validation), **feed.figures}],
        feed.figures,
    )


def pretrain(settings: Pretrain) -> TrainedRun:
    settings = with_stored_command(settings, "corpus")
    if not settings.corpus:
        say("No --corpus was given, so this is the demo: a tiny model on a few model-written Chinese passages.")
        settings = filled_in(settings, _DEMO | {"corpus": [demo_file("corpus.txt")]})
    _check(settings)
    corpus = Corpus(settings.corpus, CorpusReading.of(settings))
    say(corpus.describe())
    name = corpus.files[0].path.name.partition(".")[0]

    def has_same_data(record: RunRecord) -> bool:
        return record.data.get("corpus") == corpus.fingerprint or _is_mended(corpus, record)

    folder = stored_folder(settings, name, has_same_data)
    folder = folder or RunFolder(identity.new_default_folder(settings, name, corpus.fingerprint))
    with open_session(settings, folder) as session:
        if session.record and _is_mended(corpus, session.record):
            session.note(data={"corpus": corpus.fingerprint})
        settings = filled_in(settings, session.stored_values() | ({} if settings.max_steps else {"epochs": _EPOCHS}))
        tokenizer = _tokenizer(session, settings, corpus)
        plan = _plan(session, settings, corpus, tokenizer)
        try:
            return result_of(session.train(settings, tokenizer, plan))
        except UserError:
            if corpus.bad_line and session.record:
                file, line = corpus.bad_line
                session.note(bad_line=BadLine(file=file, line=line, before=corpus.fingerprint_before(file, line)))
            raise
