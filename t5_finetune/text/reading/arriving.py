"""Standard input as its lines arrive, for a person at a terminal or a program that waits for each answer."""

import codecs
import csv
import io
import os
import queue
import threading
from collections.abc import Iterator

from t5_finetune.errors import UserError
from t5_finetune.settings.data import Reading
from t5_finetune.text.reading.header import has_known_names
from t5_finetune.text.reading.table import BadRow, checked_text
from t5_finetune.text.reading.text_file import MAX_RECORD, starts_as_json, too_long

_CHUNK_BYTES = 2**16


def begins_as_lines(stream: io.BufferedReader, options: Reading) -> bool:
    """Whether the first line is a plain UTF-8 text, and no part of a table. It waits for input, and consumes none."""
    data = stream.peek(_CHUNK_BYTES)
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(data)
    except UnicodeDecodeError:
        return False
    first = text.lstrip("\r\n").partition("\n")[0].partition("\r")[0]
    if not data or "\0" in text or "\t" in first or first.startswith("sep="):
        return False
    if starts_as_json(text) or first.strip() in ("[", "{"):
        return False
    rows = [next(csv.reader([first], delimiter=mark), []) for mark in ",;|"]
    return not any(len(cells) > 1 and has_known_names(cells, options) for cells in rows)


def arriving_lines(stream: io.BufferedReader, most: int) -> Iterator[list[str]]:
    """Whatever lines have come, up to `most` at a time. It waits only when there is none."""
    lines: queue.Queue[str | Exception | None] = queue.Queue(most)
    beginning, descriptor = stream.read1(_CHUNK_BYTES), stream.fileno()

    def read() -> None:
        # Not through `stream`: Python aborts at its exit if a thread is waiting there.
        utf8 = codecs.getincrementaldecoder("utf-8-sig")("t5_finetune.mark")
        decoder, data, unfinished = io.IncrementalNewlineDecoder(utf8, translate=True), beginning, ""
        try:
            while data:
                *whole, unfinished = (unfinished + decoder.decode(data)).split("\n")
                for line in whole:
                    lines.put(line)
                if len(unfinished) > MAX_RECORD:
                    raise too_long("standard input")
                data = os.read(descriptor, _CHUNK_BYTES)
            if unfinished := unfinished + decoder.decode(b"", final=True):
                lines.put(unfinished)
            lines.put(None)
        except (UserError, OSError) as error:
            lines.put(error)

    threading.Thread(target=read, daemon=True).start()
    window: list[str] = []
    number = 0
    while isinstance(line := lines.get(), str):
        number += 1
        try:
            window.append(checked_text(line.strip()))
        except BadRow as problem:
            line = UserError(f"standard input, line {number}: {problem}.")
            break
        if len(window) == most or lines.empty():
            yield window
            window = []
    if window:
        yield window
    if line is not None:
        raise line
