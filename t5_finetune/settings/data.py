"""How files are read, and what becomes the model's input."""

from typing import Literal

from t5_finetune.settings.base import Settings, option


class _Files(Settings):
    """Reading files"""

    encoding: str | None = option(None, "the text encoding, such as gbk (default: detected)")
    skip_bad_rows: bool = option(False, "leave out malformed rows instead of stopping")


class CorpusReading(_Files):
    """Reading files"""

    text_column: str | None = option(None, "the key that holds a JSON line's text (default: found by name)")
    documents: Literal["lines", "paragraphs"] | None = option(
        None, "whether plain text has a document a line, or between blank lines (default: detected)"
    )


class Reading(_Files):
    """Reading files"""

    source_column: str | None = option(None, "the column to read from: a name, or a number from 0")
    target_column: str | None = option(None, "the column to learn to write: a name, or a number from 0")
    quotes: Literal["spreadsheet", "literal"] | None = option(
        None, "whether a quote that opens a cell is spreadsheet syntax or text (default: detected)"
    )
    header: bool | None = option(None, "whether the first row names the columns (default: detected)")
    sheet: str | None = option(None, "the sheet of a workbook (default: the one that holds pairs)")


class Input(Settings):
    """The model's input"""

    prefix: str = option("", "text put before every source, such as 'summarize: '")
    max_source_length: int = option(512, "tokens of a source that are kept", ge=3, le=32768)


class Lengths(Input):
    """The model's input"""

    max_target_length: int = option(128, "tokens of a target that are kept", ge=3, le=32768)
