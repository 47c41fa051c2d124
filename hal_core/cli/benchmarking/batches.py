"""From a command line, and the batch files that it includes, to the cases to run."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hal_core.cli.benchmarking.descriptors import parse_descriptor
from hal_core.cli.benchmarking.networks import NETWORKS, distinct_layers
from hal_core.cli.benchmarking.settings import IGNORED, WITH_VALUES, Settings
from hal_core.cli.benchmarking.shapes import Case, Suite
from hal_core.cli.benchmarking.tokens import Token, read_tokens
from hal_core.contract import ArgumentError

DEFAULT_NETWORK = "resnet50"
_DEEPEST_INCLUDE = 64


def read_suite(words: Sequence[str]) -> Suite:
    """Read options, descriptors, networks and batch files in order, or raise ArgumentError."""
    reader = _Reader()
    reader.read(_trailing_options_first(list(_with_values(map(Token, words)))))
    return reader.suite


def _option(token: Token) -> tuple[str | None, str]:
    """Return an option's name and value; the name is None if the token is no option."""
    if re.fullmatch("-v[0-9]+", token.text):
        return "verbose", token.text[2:]
    if not token.text.startswith("-"):
        return None, ""
    name, _, value = token.text.removeprefix("--").partition("=")
    return name, value


def _with_values(tokens: Iterable[Token]) -> Iterator[Token]:
    """Turn `--name value` into `--name=value`."""
    tokens = iter(tokens)
    for token in tokens:
        if token.text.startswith("--") and token.text[2:] in WITH_VALUES:
            value = next(tokens, None)
            if value is None or value.line != token.line or value.text.startswith("--"):
                raise token.error(f"it needs a value, as in {token.text}=VALUE")
            token = replace(token, text=f"{token.text}={value.text}")
        yield token


def _trailing_options_first(tokens: list[Token]) -> list[Token]:
    """Options after the last problem would do nothing, yet `resnet50 --mb 8` is clear enough."""
    names = [_option(token)[0] for token in tokens]
    problems = [place for place, name in enumerate(names) if name in (None, "batch")]
    if not problems:
        return [*tokens, Token(DEFAULT_NETWORK)]
    end = problems[-1] + 1
    for token, name in zip(tokens[end:], names[end:], strict=True):
        if name in WITH_VALUES and (name in names[:end] or "reset" in names[:end]):
            raise token.error("it follows the last problem. Put it before those that it is for")
    return tokens[end:] + tokens[:end]


class _Reader:
    def __init__(self) -> None:
        self.suite = Suite()
        self._settings = Settings()
        self._open: list[Path] = []
        self._folders: list[Path] = []

    def read(self, tokens: Iterable[Token]) -> None:
        for token in tokens:
            name, value = _option(token)
            if name == "batch":
                self._include(token, value)
            elif name is None:
                for problem in self._problems(token):
                    self._settings.add(problem, self.suite)
            elif name in IGNORED:
                self.suite.ignored.add(f"--{name}")
            elif name == "reset":
                self._settings.reset()
            else:
                try:
                    self._settings.set(name, value)
                except ArgumentError as error:
                    raise token.error(str(error)) from None

    def _problems(self, token: Token) -> list[Case]:
        network = token.text.lower()
        if network in NETWORKS:
            return distinct_layers(network)
        try:
            shape, name = parse_descriptor(token.text)
        except ArgumentError as error:
            reason = f"bad descriptor: {error}"
            if os.path.isfile(token.text):
                reason = f"it is a file. To read it, write --batch={token.text}"
                reason += ". A model's name must end in .onnx"
            elif not re.search("[io]c-?[0-9]", network):
                nearest = difflib.get_close_matches(network, NETWORKS, n=1)
                reason = (
                    f"it is neither a network ({', '.join(NETWORKS)}) nor a descriptor such as"
                    " ic3oc16ih32kh3ph1" + (f". Did you mean {nearest[0]}?" if nearest else "")
                )
            raise token.error(reason) from None
        return [Case(name=name or token.text, shape=shape)]

    def _include(self, token: Token, name: str) -> None:
        if not name:
            raise token.error("it needs a file's name")
        # The including file's folder is tried before those that were merely met earlier.
        beside = [token.file.parent] if token.file else []
        folders = list(dict.fromkeys([Path(), *beside, *self._folders]))
        paths = [folder / os.path.expanduser(name) for folder in folders]
        found = [path for path in paths if os.path.exists(path)]
        if not found:
            places = ", ".join(["the current folder", *map(str, folders[1:])])
            raise token.error(f"there is no such file in {places}")
        file = min(found, key=os.path.isdir)
        try:
            if any(file.samefile(outer) for outer in self._open):
                chain = " -> ".join(map(str, [*self._open, file]))
                raise token.error(f"the includes form a cycle: {chain}")
            if len(self._open) == _DEEPEST_INCLUDE:
                raise token.error(f"includes are nested more than {_DEEPEST_INCLUDE} deep")
            tokens = read_tokens(file)
        except OSError as error:
            raise token.error(f"cannot read {file}: {error.strerror}") from None
        if file.parent not in self._folders:
            self._folders.append(file.parent)
        self._open.append(file)
        self.read(_with_values(tokens))
        self._open.pop()
