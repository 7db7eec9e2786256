"""One client's request: from its prompts to searches, and from those to the choices of the answer."""

import secrets
import time
from dataclasses import dataclass
from typing import Any

from t5_finetune.decoding.request import Request, requests_for, source_of, text_of
from t5_finetune.errors import UserError
from t5_finetune.serving.protocol import CompletionRequest, Refusal
from t5_finetune.serving.streaming import Settling, before_possible_stop, before_stop
from t5_finetune.settings.data import Input
from t5_finetune.settings.decoding import Decoding
from t5_finetune.text.reading.table import BadRow, checked_text
from t5_finetune.text.template import only_template
from t5_finetune.text.tokenizers.base import Tokenizer

Json = dict[str, Any]


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer
    input: Input
    decoding: Decoding
    task: str | None
    most_tokens: int  # that a request may ask for

    def texts(self, asked: CompletionRequest) -> list[str]:
        """The prompts in the model's template."""
        try:
            template = only_template(self.input.templates(asked.task or self.task))
        except UserError as error:
            raise Refusal(400, str(error).replace("--task", "task"), "task") from None
        try:
            return [checked_text(template.wrap(prompt) if template else prompt) for prompt in asked.prompts]
        except BadRow:
            raise Refusal(400, "prompt holds a NUL, which is not text.", "prompt") from None


@dataclass
class _Choice:
    text: str  # the prompt
    was_cut: bool
    request: Request
    rank: int  # among the request's outputs
    settling: Settling | None = None
    sent: str = ""
    finished: bool = False


class Completion:
    def __init__(self, model: ServedModel, asked: CompletionRequest, decoding: Decoding) -> None:
        self._model, self._decoding, self._stops = model, decoding, asked.stops
        self._heading: Json = {"id": f"cmpl-{secrets.token_hex(12)}", "object": "text_completion"}
        self._heading |= {"created": int(time.time()), "model": model.name}
        seed = secrets.randbits(32) if asked.seed is None else asked.seed % 2**32
        self.requests: list[Request] = []
        self._choices: list[_Choice] = []
        self.prompt_tokens = self.completion_tokens = self.cut_prompts = 0
        for number, text in enumerate(model.texts(asked)):
            source, was_cut = source_of(text, model.tokenizer, model.input)
            requests = requests_for(source, model.tokenizer, decoding, seed, number)
            outputs = [(request, rank) for request in requests for rank in range(decoding.beams)]
            self._choices += [_Choice(text, was_cut, *output) for output in outputs[: decoding.outputs]]
            self.requests += requests
            self.prompt_tokens += len(source)
            self.cut_prompts += was_cut

    @property
    def finished(self) -> bool:
        return all(choice.finished for choice in self._choices)

    def _finish(self, choice: _Choice) -> tuple[str, str]:
        """The whole text, and why it ends."""
        ids, choice.finished = choice.request.outputs[choice.rank], True
        reached_limit = len(ids) == choice.request.max_length
        self.completion_tokens += len(ids) + (not reached_limit)  # the end token counts, as it does in max_tokens
        whole = text_of(ids, choice.text, self._model.tokenizer, self._decoding)
        text = before_stop(whole, self._stops)
        return text, "length" if reached_limit and text == whole and choice.text.strip() else "stop"

    def _so_far(self, choice: _Choice) -> str:
        if not choice.request.outputs or self._decoding.beams > 1 or not choice.text.strip():
            return ""
        if choice.settling is None:
            choice.settling = Settling(self._model.tokenizer, choice.text if self._decoding.restore else None)
        return before_possible_stop(choice.settling.settled(choice.request.outputs[0]), self._stops)

    def new_choices(self) -> list[Json]:
        """The text that each choice has gained since the last call."""
        found = []
        for index, choice in enumerate(self._choices):
            if choice.finished:
                continue
            text, reason = self._finish(choice) if choice.request.ended else (self._so_far(choice), None)
            if reason or len(text) > len(choice.sent):
                piece = {"index": index, "text": text[len(choice.sent) :], "finish_reason": reason, "logprobs": None}
                found.append(piece | {"prompt_truncated": choice.was_cut})
                choice.sent = text
        return found

    def answer(self, choices: list[Json], with_usage: bool) -> Json:
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        usage["total_tokens"] = sum(usage.values())
        return self._heading | {"choices": choices, "usage": usage if with_usage else None}
