"""OpenAI's completions API: what a request may hold, and how it changes the model's decoding settings."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from t5_finetune.settings.decoding import Decoding

# Parameters of the API that we lack, and the values at which they ask for nothing.
_UNSUPPORTED: dict[str, Any] = {
    "echo": False,
    "logprobs": None,
    "suffix": "",
    "logit_bias": {},
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
_MOST_STOPS = 4


class Refusal(Exception):
    """An answer with an error status, in OpenAI's form."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def as_dict(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": None}}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class CompletionRequest(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    prompt: str | list[str]
    model: str | None = None  # there is only one, so any name will do
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    n: int | None = Field(None, ge=1, le=256)
    best_of: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    # These are not OpenAI's.
    top_k: int | None = Field(None, ge=0)
    min_tokens: int | None = Field(None, ge=0)
    task: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            asked = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            if not first["loc"]:
                raise Refusal(400, f"The body must be a JSON object. {first['msg']}.") from None
            name = str(first["loc"][0])
            problem = "Give a string, or a list of strings" if name in ("prompt", "stop") else first["msg"]
            raise Refusal(400, f"{name}: {problem}.", name) from None
        for name, value in (asked.model_extra or {}).items():
            if name not in _UNSUPPORTED:
                raise Refusal(400, f"{name[:80]} is not a parameter.", name[:80])
            if value is not None and value != _UNSUPPORTED[name]:
                raise Refusal(400, f"{name} is not supported.", name)
        if asked.best_of not in (None, asked.n or 1):
            raise Refusal(400, "best_of is not supported. Start the server with --beams.", "best_of")
        if not asked.prompts:
            raise Refusal(400, "prompt is an empty list.", "prompt")
        if len(asked.stops) > _MOST_STOPS or "" in asked.stops:
            raise Refusal(400, f"stop takes up to {_MOST_STOPS} strings, none of them empty.", "stop")
        return asked

    @property
    def prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def decoding(self, saved: Decoding, most_tokens: int) -> Decoding:
        """What a request leaves out is the model's. A temperature of 0 searches, and any other samples."""
        sample = saved.sample if self.temperature is None else self.temperature > 0
        given = {
            "max_length": self.max_tokens,
            "min_length": self.min_tokens,
            "temperature": self.temperature or None,
            "top_p": self.top_p,
            "top_k": self.top_k,
        }
        changes = {name: value for name, value in given.items() if value is not None}
        changes |= {"sample": sample, "beams": 1 if sample else saved.beams, "outputs": self.n or 1}
        decoding = saved.model_copy(update=changes)
        if not sample and decoding.outputs > decoding.beams:
            message = f"n over {decoding.beams}, the server's beam width, needs a temperature above 0."
            raise Refusal(400, message, "n")
        if decoding.max_length > most_tokens:
            raise Refusal(400, f"max_tokens is over this server's limit of {most_tokens:,}.", "max_tokens")
        if (self.min_tokens or 0) > (limit := decoding.max_length or most_tokens):
            raise Refusal(400, f"min_tokens is over the limit of {limit:,} tokens.", "min_tokens")
        return decoding
