"""SentencePiece, as T5 and mT5 use it."""

import base64
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from t5_finetune.errors import UserError
from t5_finetune.text.tokenizers.base import UNKNOWN, Tokenizer

WORD_START = "▁"
SENTINELS = 100


class SentencePiece(Tokenizer):
    file_name = "spiece.model"
    keeps_spacing = True

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        proto = self.proto()
        proto.trainer_spec.unk_surface = UNKNOWN
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
        self.vocab_size = self.processor.get_piece_size()
        self.start_id, self.end_id, self.unknown_id = 0, self.processor.eos_id(), self.processor.unk_id()
        if self.end_id <= 0 or self.unknown_id == 0:
            raise UserError(
                "This SentencePiece model is not laid out for T5: id 0 must be padding, and </s> must exist."
            )
        self.opening = []
        # mT5 has its sentinels among the pieces. T5's follow the pieces, counting down.
        inner = [self.processor.piece_to_id(f"{WORD_START}<extra_id_{n}>") for n in range(SENTINELS)]
        following = list(range(self.vocab_size + SENTINELS - 1, self.vocab_size - 1, -1))
        self.sentinel_ids = self.unwritten_ids = following if self.unknown_id in inner else inner

    def proto(self) -> Any:
        return ModelProto.FromString(self.data)

    def ids(self, text: str) -> list[int]:
        return self.processor.encode(text)

    def text(self, ids: Sequence[int]) -> str:
        first_sentinel, last_sentinel = self.sentinel_ids[-1], self.sentinel_ids[0]
        return self.processor.decode(
            [i for i in ids if i < self.vocab_size and not first_sentinel <= i <= last_sentinel]
        )

    def fold(self, character: str) -> str:
        return self.text(self.ids(character)).strip()

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "SentencePiece":
        """At most `vocab_size` pieces, more only if the texts have more characters than that."""
        lines = [text[start : start + 1000] for text in texts for start in range(0, len(text), 1000)]
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=max(vocab_size, len(set().union(*lines)) + 1000),
            hard_vocab_limit=False,
            character_coverage=1.0,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            num_threads=4,  # the result depends on it
            minloglevel=2,
        )
        return cls(model.getvalue()).with_sentinels()

    def with_sentinels(self) -> "SentencePiece":
        proto = self.proto()
        for number in reversed(range(SENTINELS)):
            proto.pieces.add(piece=f"{WORD_START}<extra_id_{number}>", score=0, type=ModelProto.SentencePiece.CONTROL)
        return SentencePiece(proto.SerializeToString())

    @classmethod
    def from_tokenizer_json(cls, saved: dict[str, Any]) -> "SentencePiece":
        """Transformers 5 saves a tokenizer only in this form, which holds all that the SentencePiece file did."""
        model, kinds = saved["model"], ModelProto.SentencePiece
        if model["type"] != "Unigram":
            raise UserError(f"tokenizer.json holds a {model['type']} tokenizer, and T5's is Unigram.")
        proto = ModelProto()
        vocab = model["vocab"]
        while re.fullmatch(r"<extra_id_\d+>", vocab[-1][0]):
            vocab.pop()
        for number, (piece, score) in enumerate(vocab):
            kind = kinds.CONTROL if piece in ("<pad>", "</s>") else kinds.NORMAL
            kind = kinds.BYTE if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", piece) else kind
            proto.pieces.add(piece=piece, score=score, type=kinds.UNKNOWN if number == model["unk_id"] else kind)
        proto.trainer_spec.byte_fallback = bool(model.get("byte_fallback"))
        normalizer = saved.get("normalizer") or {}
        for step in normalizer.get("normalizers", [normalizer]):
            if step.get("precompiled_charsmap"):
                proto.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"])
        return cls(proto.SerializeToString())
