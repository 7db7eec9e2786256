"""T5-PEGASUS's tokenizer for Transformers: AutoTokenizer.from_pretrained(folder, trust_remote_code=True).

A Hugging Face export holds a copy of this file, beside pegasus_words.py. t5-finetune itself never imports it.
"""

from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizer

from .pegasus_words import PegasusWords, read_tokens


class T5PegasusTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "vocab.txt"}  # noqa: RUF012

    def __init__(self, vocab_file: str, whole_tokens: dict[str, int], **settings: Any) -> None:
        self._data = Path(vocab_file).read_bytes()
        self._words = PegasusWords(read_tokens(self._data), whole_tokens)
        roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep")}
        super().__init__(whole_tokens=whole_tokens, **roles | settings)

    @property
    def vocab_size(self) -> int:
        return len(self._words.tokens)

    def get_vocab(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self._words.tokens)}

    def _tokenize(self, text: str) -> list[str]:
        return [self._words.tokens[number] for number in self._words.ids(text)]

    def _convert_token_to_id(self, token: str) -> int:
        return self._words.vocab.get(token, self._words.added.get(token, self._words.vocab["[UNK]"]))

    def _convert_id_to_token(self, index: int) -> str:
        return self._words.tokens[index] if index < self.vocab_size else "[UNK]"

    def build_inputs_with_special_tokens(self, first: list[int], second: list[int] | None = None) -> list[int]:
        rest = [*second, self.sep_token_id] if second else []
        return [self.cls_token_id, *first, self.sep_token_id, *rest]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._words.text(map(self._convert_token_to_id, tokens))

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory) / "-".join(filter(None, [filename_prefix, "vocab.txt"]))
        path.write_bytes(self._data)
        return (str(path),)
