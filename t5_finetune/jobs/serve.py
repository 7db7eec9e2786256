"""A model as an HTTP service."""

import importlib.util
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from t5_finetune.console import say
from t5_finetune.engines import start_engine
from t5_finetune.errors import UserError
from t5_finetune.jobs.predicting import with_flags
from t5_finetune.settings.jobs import Serve
from t5_finetune.settings.training import Predicting
from t5_finetune.signals import Stopped, stop_afterwards
from t5_finetune.training.builder import place

if TYPE_CHECKING:
    from t5_finetune.serving.server import Server

KEY_VARIABLE = "T5_FINETUNE_API_KEY"
_LEAST_TOKEN_LIMIT = 256
_SPARE_CONNECTIONS = 512  # beyond the queue, for idle clients and for those that are being refused


def _key(settings: Serve) -> str | None:
    """There is no flag for the key itself, since all users of a machine can read a command line."""
    if settings.api_key_file is not None:
        key = Path(settings.api_key_file).expanduser().read_text("latin-1").strip()
    elif not (key := os.environ.get(KEY_VARIABLE, "").strip()):
        return None
    if not (key and key.isascii() and key.isprintable()):
        raise UserError("The key must be one line of ASCII characters.")
    return key


def _name(model: str) -> str:
    """A folder's path is not shown to clients. A run's best/ is named after the run."""
    path = Path(model).expanduser()
    if not path.exists():
        return model
    path = path.resolve()
    return path.parent.name if path.name in ("best", "last") else path.name


def open_server(settings: Serve) -> "Server":
    """Compiled, and listening."""
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn", "prometheus_client"))):
        raise UserError("Serving needs the `serve` extra: uv sync --extra serve, or pip install '.[serve]'.")
    key, engine = _key(settings), start_engine(settings)
    # These import Keras, which must wait until the engine has chosen its backend.
    from t5_finetune.serving.app import make_app
    from t5_finetune.serving.completion import ServedModel
    from t5_finetune.serving.server import Server, bound_socket
    from t5_finetune.serving.worker import Limits, Worker

    with ExitStack() as on_failure:
        bound = on_failure.enter_context(bound_socket(settings.host, settings.port, key is not None))
        checkpoint = with_flags(settings)
        tokenizer, decoding, longest = (
            checkpoint.need_tokenizer(),
            checkpoint.decoding,
            checkpoint.input.max_source_length,
        )
        checkpoint.input.templates(settings.task)  # refuses a task that the model lacks
        most_tokens = max(_LEAST_TOKEN_LIMIT, decoding.for_sources(longest).max_length)
        name = settings.name or _name(settings.model)
        served = ServedModel(name, tokenizer, checkpoint.input, decoding, settings.task, most_tokens)
        predictor = place(checkpoint, engine, Predicting.of(settings)).predictor
        say(f"Compiling, in {predictor.runtime.model.dtype}.")
        worker = Worker(predictor, tokenizer, decoding, Limits(longest, most_tokens, settings.batch_size))
        app = make_app(served, worker, key, settings.max_request_bytes, settings.max_queue)
        server = Server(app, worker, bound, settings.max_queue + _SPARE_CONNECTIONS)
        on_failure.pop_all()
    say(
        f"Ready: {name} is at {server.url}/v1, {'with' if key else 'without'} a key. A request may have "
        f"{settings.max_request_bytes:,} bytes and ask for {most_tokens:,} tokens; prompts are cut at {longest:,} "
        f"tokens; the queue holds {settings.max_queue:,} texts."
    )
    return server


def serve(settings: Serve) -> None:
    """A signal is how a server is meant to end, so it is no failure."""
    server = open_server(settings)
    with suppress(Stopped), stop_afterwards():
        server.run()
    say("Stopped.")
