"""The one place that knows the kinds of tokenizer, and tells them apart in files and folders."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from t5_finetune.console import say
from t5_finetune.errors import UserError, reading
from t5_finetune.text.tokenizers import transformers_folder
from t5_finetune.text.tokenizers.base import OPTIONS_FILE, Options, Tokenizer
from t5_finetune.text.tokenizers.pegasus_words import IDEOGRAPHS
from t5_finetune.text.tokenizers.sentence_piece import SentencePiece
from t5_finetune.text.tokenizers.tokenizer_json import BYTE_CLASS, T5_CLASS, TokenizerJson
from t5_finetune.text.tokenizers.word_piece import WordPiece

_KINDS = (SentencePiece, WordPiece, TokenizerJson)
FILE_NAMES = (*(kind.file_name for kind in _KINDS), OPTIONS_FILE)  # that `to_files` may give
FOREIGN_FILES = (*transformers_folder.FILES, "sentencepiece*.model")
_PEGASUS_CLASSES = ("T5PegasusTokenizer", "RoFormerTokenizer")
_CHINESE_WORD = re.compile(f"^[{IDEOGRAPHS}]{{2}}", re.MULTILINE)


def to_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    return tokenizer.files()


def from_files(files: Mapping[str, bytes]) -> Tokenizer | None:
    """The inverse of `to_files`. An export has a tokenizer.json beside another kind's file, and the other counts."""
    options = Options.model_validate_json(files.get(OPTIONS_FILE, b"{}"))
    return next((kind(files[kind.file_name], options) for kind in _KINDS if kind.file_name in files), None)


def read_saved(folder: Path) -> Tokenizer | None:
    """What `Tokenizer.save` wrote."""
    with reading(folder, "a folder with a tokenizer"):
        return from_files({name: (folder / name).read_bytes() for name in FILE_NAMES if (folder / name).exists()})


def read_file(path: Path) -> Tokenizer:
    """One file by itself, whatever lies beside it: SentencePiece's, T5-PEGASUS's vocab.txt, or a tokenizer.json."""
    with reading(path, "a tokenizer"):
        if path.suffix == ".json":
            return transformers_folder.finish(json.loads(path.read_bytes()), {}, {})
        return (WordPiece if path.suffix == ".txt" else SentencePiece)(path.read_bytes())


def _is_t5_pegasus(folder: transformers_folder.Folder) -> bool:
    """Its ports name no tokenizer or the wrong one, but BertTokenizer has no use for Chinese words in a vocabulary."""
    if not folder.has("vocab.txt") or folder.has("spiece.model"):
        return False
    if folder.named_class in _PEGASUS_CLASSES:
        return True
    if not _CHINESE_WORD.search((folder.path / "vocab.txt").read_text("utf-8", errors="replace")):
        return False
    if folder.named_class in ("", T5_CLASS):
        return True
    say(
        f"{folder.path} names {folder.named_class}, which never gives the Chinese words of its vocabulary. If it is a "
        "port of T5-PEGASUS, name its vocab.txt with --tokenizer."
    )
    return False


def read_foreign(path: Path) -> Tokenizer | None:
    """The tokenizer of a folder that another library wrote."""
    folder = transformers_folder.Folder(path)
    if _is_t5_pegasus(folder):
        tokenizer = read_file(path / "vocab.txt")
        added = transformers_folder.added_texts(folder)
        return tokenizer.extended([], added, sentinels=False) if added else tokenizer
    has_vocabulary = any(map(folder.has, ("tokenizer.json", "spiece.model", "vocab.txt", "vocab.json")))
    if folder.is_for_transformers and (has_vocabulary or folder.named_class == BYTE_CLASS):
        return transformers_folder.read(folder)
    for pattern in ("spiece.model", "sentencepiece*.model", "vocab.txt"):
        if len(found := sorted(path.glob(pattern))) > 1:
            raise UserError(f"{path} has several tokenizers, {[file.name for file in found]}. Give --tokenizer.")
        if found:
            return read_file(found[0])
    return None
