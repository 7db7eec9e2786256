"""Serves the SavedModel in this file's folder, without t5-finetune:

    python serve.py "a text" "another text"

It needs tensorflow, and sentencepiece for a spiece.model or rjieba and tokenizers for a vocab.txt. The signature
takes source_ids, int32 [texts, length] padded with 0, and gives output_ids, int32 [texts, outputs, max_length].
The text printed is the tokenizer's own: capitals and spacing are not restored from the source.
"""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

FOLDER = Path(__file__).parent
Codec = tuple[list[int], Callable[[str], list[int]], Callable[[list[int]], str]]  # opening ids, encode, decode


def sentence_piece() -> Codec:
    import sentencepiece

    pieces = sentencepiece.SentencePieceProcessor(model_file=str(FOLDER / "spiece.model"))
    return [], pieces.encode, lambda ids: pieces.decode([i for i in ids if i != pieces.unk_id()])


def word_piece() -> Codec:
    import rjieba
    from tokenizers import BertWordPieceTokenizer

    bert = BertWordPieceTokenizer(str(FOLDER / "vocab.txt"), lowercase=True, handle_chinese_chars=False)
    characters = BertWordPieceTokenizer(str(FOLDER / "vocab.txt"), lowercase=True)

    def encode(text: str) -> list[int]:
        ids: list[int] = []
        for word in rjieba.cut(bert.normalize(text), False):
            known = bert.token_to_id(word)
            ids += characters.encode(word, add_special_tokens=False).ids if known is None else [known]
        return ids

    return (
        [bert.token_to_id("[CLS]")],
        encode,
        lambda ids: re.sub(r"(?<![a-z0-9]) | (?![a-z0-9])", "", bert.decode(ids)),
    )


def generate(texts: list[str]) -> list[str]:
    settings = json.loads((FOLDER / "serving.json").read_text())
    opening, encode, decode = sentence_piece() if (FOLDER / "spiece.model").exists() else word_piece()
    end, room = settings["end_id"], settings["max_source_length"] - 1
    sources = [[*(opening + encode(settings["prefix"] + text))[:room], end] for text in texts]
    model = tf.saved_model.load(str(FOLDER))
    outputs = model.signatures["serving_default"](source_ids=tf.ragged.constant(sources, tf.int32).to_tensor())
    return [decode(ids[: [*ids, end].index(end)]) for ids in outputs["output_ids"][:, 0].numpy().tolist()]


if __name__ == "__main__":
    print("\n".join(generate(sys.argv[1:])))
