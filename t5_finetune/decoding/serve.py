"""Serves the SavedModel in this file's folder, without t5-finetune:

    python serve.py "a text" "another text"

It needs tensorflow; and sentencepiece for a spiece.model, tokenizers for a tokenizer.json, or tokenizers, regex and
rjieba for a vocab.txt. The signature takes source_ids, int32 [texts, length] filled up with the padding id, and gives
output_ids, int32 [texts, outputs, max_length]. The text printed is the tokenizer's own: nothing is restored.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

FOLDER = Path(__file__).parent
SETTINGS = json.loads((FOLDER / "serving.json").read_text()) if (FOLDER / "serving.json").exists() else {}
Codec = tuple[Callable[[str], list[int]], Callable[[list[int]], str]]


def sentence_piece() -> Codec:
    import sentencepiece

    pieces = sentencepiece.SentencePieceProcessor(model_file=str(FOLDER / "spiece.model"))
    return pieces.encode, lambda ids: pieces.decode([number for number in ids if number < pieces.get_piece_size()])


def word_piece() -> Codec:
    from pegasus_words import PegasusWords, read_tokens

    words = PegasusWords(read_tokens((FOLDER / "vocab.txt").read_bytes()), SETTINGS["added_tokens"])
    return words.ids, words.text


def tokenizer_json() -> Codec:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    tokenizer.encode_special_tokens = SETTINGS["split_special_tokens"]
    if SETTINGS["exact_scores"]:  # the library's JSON parser is off in the last bit, which can settle a tie
        model = json.loads((FOLDER / "tokenizer.json").read_bytes())["model"]
        tokenizer.model = tokenizers.models.Unigram(list(map(tuple, model["vocab"])), model["unk_id"], False)
    return (
        lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
        lambda ids: tokenizer.decode(ids, skip_special_tokens=False),
    )


def generate(texts: list[str]) -> list[str]:
    codecs = {"spiece.model": sentence_piece, "vocab.txt": word_piece, "tokenizer.json": tokenizer_json}
    encode, decode = codecs[SETTINGS["tokenizer"]]()
    end, room = SETTINGS["end_id"], SETTINGS["max_source_length"] - 1
    sources = [[*(SETTINGS["opening_ids"] + encode(SETTINGS["prefix"] + text))[:room], end] for text in texts]
    source_ids = tf.ragged.constant(sources, tf.int32).to_tensor(SETTINGS["pad_id"])
    model = tf.saved_model.load(str(FOLDER))
    outputs = model.signatures["serving_default"](source_ids=source_ids)["output_ids"][:, 0].numpy().tolist()
    ended = (ids[: [*ids, end].index(end)] for ids in outputs)
    return [decode([number for number in ids if number not in SETTINGS["hidden_ids"]]) for ids in ended]


if __name__ == "__main__":
    print("\n".join(generate(sys.argv[1:])))
