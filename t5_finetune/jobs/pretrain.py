"""The pretrain command."""

from collections.abc import Iterator

from t5_finetune.console import excerpt, say
from t5_finetune.errors import UserError
from t5_finetune.feed.corpus_feed import WINDOW_CHARACTERS, CorpusFeed, Objective
from t5_finetune.feed.survey import SIDES, check_unknown, describe_lengths
from t5_finetune.jobs.session import demo_file, open_session
from t5_finetune.runs.run import Validation
from t5_finetune.settings.data import CorpusReading
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.jobs import Pretrain
from t5_finetune.text.reading.corpus import Corpus

_DEMO = {"model": "tiny", "batch_size": 8, "epochs": 4, "learning_rate": 3e-3, "validate_first": True}


def pretrain(settings: Pretrain) -> None:
    if not settings.corpus:
        say("No --corpus was given, so this is the demo: a tiny model on a few model-written Chinese passages.")
        settings = Pretrain.parse(_DEMO | Pretrain.given_in(settings) | {"corpus": [demo_file("corpus.txt")]})
    if settings.best_by not in ("loss", "accuracy"):
        raise UserError("Pretraining validates by loss and accuracy only. Choose one of them for --best-by.")
    if settings.prefix:
        raise UserError("--prefix is for fine-tuning.")
    if settings.schedule in ("linear", "cosine") and not settings.max_steps:
        raise UserError(
            f"The {settings.schedule} schedule needs --max-steps: a corpus's length is not known beforehand."
        )
    corpus = Corpus(settings.corpus, CorpusReading.of(settings))

    def documents() -> Iterator[str]:
        return (document for window in corpus.windows(WINDOW_CHARACTERS) for document in window.documents)

    with open_session(settings, corpus.files[0].name.partition(".")[0], corpus.fingerprint, documents) as session:
        tokenizer = session.encoder.tokenizer
        if settings.objective == "span-corruption" and not tokenizer.sentinel_ids:
            raise UserError(
                "Span corruption needs sentinel tokens, and this vocabulary has no [unused] slots for them."
            )
        feed = CorpusFeed(
            corpus,
            Objective(settings.objective, session.encoder),
            settings.batch_size,
            settings.seed,
            settings.workers,
            session.cluster,
        )
        say(f"Corpus: {corpus.bytes:,} bytes, {len(corpus.files):,} file(s); held out: {len(feed.validation):,} pairs.")
        for side, ids in zip(SIDES, feed.validation[0], strict=True):
            say(f"  {side}, such as: {excerpt(tokenizer.decode(ids), 70)}")
            say(f"          {describe_lengths(feed.figures[side])}")
            check_unknown(feed.figures[side]["unknown"], settings.max_unknown, "the corpus")
        surveys = [{"file": "The held-out pairs", "rows": len(feed.validation), **feed.figures}]
        decoding = Decoding(max_length=settings.max_target_length)
        session.train(feed, Validation(feed.validation), decoding, {"corpus": corpus.fingerprint}, surveys, epochs=1)
