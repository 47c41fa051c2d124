"""A batch file as a stream of tokens, each with the place that it came from."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from hal_core.contract import ArgumentError
from hal_core.contract.sizes import format_size

_LARGEST_FILE = 64 << 20
_LONGEST_QUOTE = 120
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Joined files have byte-order marks inside them, and DOS ends a file with Ctrl-Z.
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))


@dataclass(frozen=True)
class Token:
    """A word of a file, or of the command line if it has no file."""

    text: str
    file: Path | None = None
    line: int = 0

    def error(self, reason: str) -> ArgumentError:
        """Return an error that names this token and its place."""
        place = f"{self.file}:{self.line}: " if self.file else ""
        shown = self.text[:_LONGEST_QUOTE] + ("..." if self.text[_LONGEST_QUOTE:] else "")
        return ArgumentError(f"{place}{shown!r}: {reason.rstrip('.')}" + "." * (reason[-1] != "?"))


def read_tokens(file: Path) -> list[Token]:
    """Split a file at white space, dropping comments and joining at a final backslash."""
    tokens: list[Token] = []
    joining = False
    for token in _words(file):
        text = token.text.removesuffix("\\")
        if tokens and (joining or not text):
            tokens[-1] = replace(tokens[-1], text=tokens[-1].text + text)
        elif text:
            tokens.append(replace(token, text=text))
        joining = text != token.text
    return tokens


def _words(file: Path) -> Iterator[Token]:
    for number, line in enumerate(re.split(r"\r*\n|\r", _read_text(file)), 1):
        for word in line.split():
            if word.startswith("#"):
                break
            yield Token(word, file, number)


def _read_text(file: Path) -> str:
    with file.open("rb") as stream:
        data = stream.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise ArgumentError(f"{file} is over {format_size(_LARGEST_FILE)}, so it is no batch file.")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        # The syntax is ASCII, so a wrong guess can only misspell a name.
        text = data.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    if "\0" in text:
        raise ArgumentError(f"{file} is not text. Save a batch file as UTF-8.")
    return text.translate(_INVISIBLE)
