"""A SentencePiece file by itself, run by the sentencepiece library."""

import io
from collections.abc import Iterable, Sequence
from itertools import groupby

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from t5_finetune.errors import UserError
from t5_finetune.text.tokenizers import pipelines
from t5_finetune.text.tokenizers.base import Options, Tokenizer, check_text
from t5_finetune.text.tokenizers.pipelines import WORD_START, Pipeline, Proto, sentinel_name
from t5_finetune.text.tokenizers.restore import UNKNOWN
from t5_finetune.text.tokenizers.tokenizer_json import TokenizerJson

SENTINELS = 100


def read_proto(data: bytes) -> Proto:
    return ModelProto.FromString(data)


class SentencePiece(Tokenizer):
    file_name = "spiece.model"

    def __init__(self, data: bytes, options: Options | None = None) -> None:
        super().__init__(data, options)
        proto = self.proto()
        proto.trainer_spec.unk_surface = UNKNOWN
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
        self.vocab_size = self.processor.get_piece_size()
        self.start_id, self.end_id, self.unknown_id = 0, self.processor.eos_id(), self.processor.unk_id()
        if self.end_id < 0:
            raise UserError("This SentencePiece model has no end token, </s>, which T5 needs.")
        if 0 in (self.end_id, self.unknown_id):  # MADLAD's, which pads with <s>
            candidates = (self.processor.pad_id(), self.processor.bos_id(), self.unknown_id)
            self.pad_id = next(number for number in candidates if number >= 0)
        self.opening = []
        self.sentinels = self._find_sentinels()
        self._sentinel_names = {number: name for name, number in self.sentinels.items()}

    def _find_sentinels(self) -> dict[str, int]:
        """mT5 has its sentinels among the pieces. T5's follow the pieces, counting down."""
        names = [sentinel_name(number) for number in range(SENTINELS)]
        for mark in (WORD_START, ""):
            ids = {name: self.processor.piece_to_id(mark + name) for name in names}
            if ids[names[0]] != self.unknown_id:
                return {name: number for name, number in ids.items() if number != self.unknown_id}
        return {name: self.vocab_size + SENTINELS - 1 - number for number, name in enumerate(names)}

    def proto(self) -> Proto:
        return read_proto(self.data)

    def ids(self, text: str) -> list[int]:
        check_text(text)
        return self.processor.encode(text)

    def text(self, ids: Sequence[int]) -> str:
        parts = []
        for is_sentinel, group in groupby(ids, self._sentinel_names.__contains__):
            if is_sentinel:
                parts += [self._sentinel_names[number] for number in group]
            else:
                parts.append(self.processor.decode([number for number in group if number < self.vocab_size]))
        return " ".join(filter(None, parts))

    def pipeline(self) -> Pipeline:
        """This model as a tokenizer.json, with the padding, end and unknown tokens as its special ones."""
        pipeline = pipelines.from_sentence_piece(self.proto())
        names = [self.processor.id_to_piece(number) for number in (self.pad_id, self.end_id, self.unknown_id)]
        pipelines.add_tokens(pipeline, [pipelines.added_token(name, special=True) for name in names])
        pipelines.set_wrapping(pipeline, [], names[1])
        return pipeline

    def extended(self, characters: Sequence[str], tokens: Sequence[str], sentinels: bool) -> TokenizerJson:
        """SentencePiece cannot keep line breaks or read control tokens in a text, so this gives a tokenizer.json."""
        pipeline = self.pipeline()
        vocab = pipeline["model"]["vocab"]
        for name, number in self.sentinels.items():
            if number < self.vocab_size and isinstance(vocab, list):
                vocab[number][0] = name
            elif number < self.vocab_size:
                vocab[name] = vocab.pop(self.processor.id_to_piece(number))
        by_id = sorted(self.sentinels, key=self.sentinels.__getitem__)
        pipelines.add_tokens(pipeline, [pipelines.added_token(name, special=True) for name in by_id])
        converted = TokenizerJson.of(pipeline, self.options.model_copy(update={"pad_id": self.pad_id}))
        return converted.extended(characters, tokens, sentinels)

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
            proto.pieces.add(piece=WORD_START + sentinel_name(number), score=0, type=ModelProto.SentencePiece.CONTROL)
        return SentencePiece(proto.SerializeToString(), self.options)
