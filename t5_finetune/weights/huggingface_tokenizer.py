"""Our tokenizers as the files that Transformers reads."""

import json
from pathlib import Path

import tokenizers
from tokenizers import decoders, normalizers

from t5_finetune.console import say
from t5_finetune.text.tokenizers.base import Tokenizer
from t5_finetune.text.tokenizers.sentence_piece import SentencePiece
from t5_finetune.text.tokenizers.word_piece import WordPiece


def _unigram(tokenizer: SentencePiece, vocab_size: int) -> tokenizers.Tokenizer:
    """Transformers' own conversion of a SentencePiece file loses the byte pieces, which mT5 has."""
    proto = tokenizer.proto()
    vocab = [(piece.piece, piece.score) for piece in proto.pieces]
    following = [number for number in reversed(tokenizer.sentinel_ids) if len(vocab) <= number < vocab_size]
    vocab += [(f"<extra_id_{tokenizer.sentinel_ids.index(number)}>", 0.0) for number in following]
    built = tokenizers.Tokenizer(
        tokenizers.models.Unigram(vocab, tokenizer.unknown_id, proto.trainer_spec.byte_fallback)
    )
    table = proto.normalizer_spec.precompiled_charsmap
    spaces = [normalizers.Strip(), normalizers.Replace(tokenizers.Regex(" {2,}"), " ")]
    built.normalizer = normalizers.Sequence([normalizers.Precompiled(table), *spaces] if table else spaces)
    built.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    built.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", None, [("</s>", tokenizer.end_id)])
    built.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return built


def write_tokenizer(tokenizer: Tokenizer, vocab_size: int, max_length: int, folder: Path) -> None:
    tokenizer.save(folder)
    saved: dict[str, object] = {"model_max_length": max_length, "model_input_names": ["input_ids", "attention_mask"]}
    if isinstance(tokenizer, SentencePiece):
        _unigram(tokenizer, vocab_size).save(str(folder / "tokenizer.json"))
        names = {"pad_token": 0, "eos_token": tokenizer.end_id, "unk_token": tokenizer.unknown_id}
        saved |= {name: tokenizer.processor.id_to_piece(number) for name, number in names.items()}
        saved["tokenizer_class"] = "PreTrainedTokenizerFast"
    elif isinstance(tokenizer, WordPiece):
        # RoFormer's tokenizer is also jieba, then WordPiece; from vocab.txt alone, Transformers 5 cuts no words.
        plain = tokenizers.BertWordPieceTokenizer(tokenizer.vocab, handle_chinese_chars=False)
        plain.save(str(folder / "tokenizer.json"))
        say(
            "Transformers' nearest tokenizer is RoFormer's, which needs rjieba, and splits words with symbols, such "
            "as C++, differently. For exactly the trained ids, use t5_finetune.load_tokenizer."
        )
        # CTranslate2 needs the two tokens.
        saved |= {"tokenizer_class": "RoFormerTokenizer", "bos_token": "[CLS]", "eos_token": "[SEP]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(saved, indent=2))
