"""Our tokenizers as the files that Transformers reads."""

import json
from pathlib import Path

from t5_finetune.text.sentence_piece import SENTINELS, SentencePiece
from t5_finetune.text.tokenizer import Tokenizer


def write_tokenizer(tokenizer: Tokenizer, max_length: int, folder: Path) -> None:
    tokenizer.save(folder)
    saved: dict[str, object] = {"model_max_length": max_length, "model_input_names": ["input_ids", "attention_mask"]}
    if isinstance(tokenizer, SentencePiece):
        follow = tokenizer.sentinel_ids[-1] >= tokenizer.vocab_size
        saved |= {"tokenizer_class": "T5Tokenizer", "extra_ids": SENTINELS * follow}
    else:
        # RoFormer's tokenizer is also jieba, then WordPiece.
        saved |= {"tokenizer_class": "RoFormerTokenizer", "do_lower_case": True}
        saved |= {"bos_token": "[CLS]", "eos_token": "[SEP]"}  # CTranslate2 needs both
    (folder / "tokenizer_config.json").write_text(json.dumps(saved, indent=2))
