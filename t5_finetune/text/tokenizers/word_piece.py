"""T5-PEGASUS's tokenizer, on a vocab.txt."""

from collections.abc import Sequence

import numpy as np

from t5_finetune.errors import UserError
from t5_finetune.text.tokenizers.base import Options, Tokenizer, check_text
from t5_finetune.text.tokenizers.pegasus_words import PegasusWords, read_tokens
from t5_finetune.text.tokenizers.restore import UNKNOWN


class WordPiece(Tokenizer):
    file_name = "vocab.txt"
    keeps_spacing = False

    def __init__(self, data: bytes, options: Options | None = None) -> None:
        super().__init__(data, options)
        listed = read_tokens(data)
        if missing := [token for token in ("[PAD]", "[UNK]", "[CLS]", "[SEP]") if token not in listed]:
            raise UserError(f"This is not a WordPiece vocabulary: it lacks {', '.join(missing)}.")
        self._words = PegasusWords(listed, self.options.added)
        self.tokens, self.vocab, self.special_ids = self._words.tokens, self._words.vocab, self._words.special_ids
        self.vocab_size = len(self.tokens)
        self.pad_id, self.unknown_id = self.vocab["[PAD]"], self.vocab["[UNK]"]
        self.start_id, self.end_id = self.vocab["[CLS]"], self.vocab["[SEP]"]
        self.opening = [self.start_id]
        self.sentinels = {listed[number]: number for number in sorted(self.special_ids) if "unused" in listed[number]}

    def ids(self, text: str) -> list[int]:
        check_text(text)
        return self._words.ids(text)

    def text(self, ids: Sequence[int]) -> str:
        return self._words.text(ids, UNKNOWN)

    def unwritten(self, model_vocab_size: int, sentinels: bool = False) -> np.ndarray:
        mask = super().unwritten(model_vocab_size, sentinels)
        mask[list(self.special_ids - {self.end_id, self.unknown_id, *self.sentinel_ids})] = True
        return mask

    def extended(self, characters: Sequence[str], tokens: Sequence[str], sentinels: bool) -> "WordPiece":
        added = self.options.added | (self.sentinels if sentinels else {})
        size = self.vocab_size
        for token in (*characters, *tokens):
            if token in self.vocab:
                added[token] = self.vocab[token]
            elif token not in added:
                added[token] = size
                size += 1
        return WordPiece(self.data, self.options.model_copy(update={"added": added}))
