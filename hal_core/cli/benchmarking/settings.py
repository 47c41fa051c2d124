"""benchdnn's options: which of them are honoured, and what their values mean."""

from __future__ import annotations

import difflib
import itertools
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hal_core.cli.benchmarking.descriptors import format_descriptor
from hal_core.cli.benchmarking.shapes import BYTE_TYPES, RESULT_TYPES, TYPES, Case, Pass, Suite
from hal_core.contract import ArgumentError

_OTHER_TYPES = re.compile(r"[su](4|8|16|32|64)|f[48]_e\dm\d|e8m0|tf32")
_LAYOUTS = {
    **dict.fromkeys(["abx", "abc", "abcd", "abcde", "ncw", "nchw", "ncdhw"], "channels_first"),
    **dict.fromkeys(["axb", "acb", "acdb", "acdeb", "nwc", "nhwc", "ndhwc"], "channels_last"),
    "any": "any",
}
_STREAM_KINDS = {
    "def": "default",
    **{kind: kind for kind in ("default", "in_order", "out_of_order")},
}
_CLASSES = {"alpha": "a-zA-Z", "digit": "0-9", "alnum": "a-zA-Z0-9", "lower": "a-z", "upper": "A-Z"}
_CLASSES |= {"space": r"\s", "blank": r" \t", "xdigit": "0-9a-fA-F", "punct": r"!-/:-@\[-`{-~"}

# Options that change the problem in ways that we do not offer, with the values that do not.
_UNUSED = {
    "alg": ("direct", "auto", "convolution_direct", "convolution_auto"),
    "wtag": ("any",),
    "bia-dt": ("undef",),
    "cfg": ("f32",),
    "strides": ("::",),
    "attr-post-ops": (),
    "attr-scales": (),
    "attr-zero-points": (),
    "attr-precomputed-reductions": (),
    "attr-dropout": (),
    "attr-rounding-mode": (),
    "attr-fpmath": ("strict",),
    "attr-acc-mode": ("strict",),
    "attr-scratchpad": ("library",),
    "attr-deterministic": ("false", "0"),
}
IGNORED = frozenset(
    {
        *("allow-enum-tags-only", "canonical", "check-ref-impl", "cold-cache", "conv"),
        *("cpu-isa-hints", "ctx-exe", "ctx-init", "engine", "execution-mode", "fast-ref"),
        *("fix-times-per-prb", "global-impl", "global-skip-impl", "impl", "max-ms-per-prb"),
        *("mem-check", "memory-kind", "mode", "mode-modifier", "num-streams", "perf-template"),
        *("repeats-per-prb", "skip-impl", "start", "summary", "verbose"),
    }
)
"""Options that steer benchdnn itself, and leave the problems as they are."""


def _batch(value: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", value):
        raise ArgumentError(f"{value!r} is no batch size; use a number, or 0 for the problem's own")
    return int(value)


def _direction(value: str) -> Pass:
    if value.upper() not in Pass.__members__:
        raise ArgumentError(f"{value!r} is no direction; use {', '.join(Pass)}")
    return Pass(value.upper())


def parse_dtype(value: str) -> str | None:
    """Return the `Case.dtype` for a value of `--dt`; None for types that we do not convolve."""
    x, w, y = (value.split(":") * 3)[:3]
    if value.count(":") in (0, 2) and {x, w} <= BYTE_TYPES.keys() and y in RESULT_TYPES:
        return ":".join(RESULT_TYPES[name] for name in (x, w, y))
    names = [TYPES.get(name, name) for name in value.split(":")]
    known = all(name in TYPES.values() or _OTHER_TYPES.fullmatch(name) for name in names)
    if not known or len(names) not in (1, 3):
        raise ArgumentError(
            f"{value!r} is no type; use {', '.join(TYPES)}, or three as src:wei:dst"
        )
    return names[0] if len(set(names)) == 1 and names[0] in TYPES.values() else None


def _stream_kind(value: str) -> str:
    if value not in _STREAM_KINDS:
        raise ArgumentError(f"{value!r} is no stream kind; use def, in_order or out_of_order")
    return _STREAM_KINDS[value]


# Each has a default, and a parser that gives None for a value which we have no use for.
_HONOURED: dict[str, tuple[str, Callable[[str], Any]]] = {
    "mb": ("0", _batch),
    "dir": ("FWD_B", _direction),
    "dt": ("f32", parse_dtype),
    "stag": ("any", _LAYOUTS.get),
    "dtag": ("any", _LAYOUTS.get),
    "stream-kind": ("def", _stream_kind),
}
WITH_VALUES = frozenset({*_HONOURED, *_UNUSED, "match", "batch"})


class Settings:
    """The options in force. Each holds a list of values, and all their combinations are run."""

    def __init__(self) -> None:
        self._values: dict[str, list[tuple[str, Any]]] = {}
        self._match: re.Pattern[str] | None = None
        self.set("stream-kind", "")
        self.reset()

    def reset(self) -> None:
        """Restore the defaults of all but the stream kind, as benchdnn does."""
        self._values = {"stream-kind": self._values["stream-kind"]}
        for name in _HONOURED:
            if name not in self._values:
                self.set(name, "")
        self._match = None

    def set(self, name: str, text: str) -> None:
        """Take `--name=text`. An empty value is the default."""
        values = text.lower().split(",")
        if name == "match":
            self._match = _basic_regex(text) if text else None
        elif name in _HONOURED:
            default, parse = _HONOURED[name]
            self._values[name] = [(value, parse(value or default)) for value in values]
        elif name in _UNUSED:
            harmless = ("", *_UNUSED[name])
            self._values[name] = [(value, value in harmless or None) for value in values]
        else:
            names = [*WITH_VALUES, *IGNORED, "reset", "check", "list", "json", "device", "tune"]
            if name in names:
                raise ArgumentError("this option belongs on the command line")
            nearest = difflib.get_close_matches(name, sorted(names), n=1)
            advice = f"Did you mean --{nearest[0]}?" if nearest else "See `hal bench --help`"
            raise ArgumentError(f"there is no such option. {advice}")

    def add(self, problem: Case, suite: Suite) -> None:
        """Add each combination of the values to the suite's cases, or to its count of skips."""
        # Those of _UNUSED are counted, not listed: all their usable values mean the same to us.
        unused = {name: values for name, values in self._values.items() if name in _UNUSED}
        usable = {name: sum(bool(ok) for _, ok in values) for name, values in unused.items()}
        combinations = math.prod(map(len, unused.values()))
        for choice in itertools.product(*(self._values[name] for name in _HONOURED)):
            chosen = dict(zip(_HONOURED, choice, strict=True))
            case, refused = _variant(problem, chosen)
            if self._match and not self._match.search(_printed(case, chosen["dt"][0] or "f32")):
                suite.filtered = True
                continue
            served = 0 if refused else math.prod(usable.values())
            if served:
                suite.cases.append(case)
            suite.skipped += combinations - served
            suite.skipped_for.update(dict.fromkeys(refused, combinations))
            for name, values in unused.items():
                if unusable := len(values) - usable[name]:
                    suite.skipped_for[f"--{name}"] += combinations // len(values) * unusable


def _variant(base: Case, chosen: dict[str, tuple[str, Any]]) -> tuple[Case, list[str]]:
    """Apply one value of each honoured option; also name the options that cannot be applied."""
    values = {name: value for name, (_, value) in chosen.items()}
    refused = [f"--{name}" for name, value in values.items() if value is None]
    layouts = {values["stag"], values["dtag"]} - {"any", None}
    if len(layouts) > 1:
        refused.append("--dtag")  # the output lies as the input does
    dtype, is_forward = values["dt"] or base.dtype, values["dir"].is_forward
    if ":" in dtype and not is_forward:
        refused.append("--dt")  # integers have no gradients
    case = replace(
        base,
        shape=base.shape.with_batch(values["mb"]) if values["mb"] else base.shape,
        direction=values["dir"],
        dtype=dtype,
        layout=min(layouts, default=base.layout),
        stream_kind=values["stream-kind"],
        activation=base.activation if is_forward and not dtype.endswith("int32") else None,
    )
    return case, refused


def _printed(case: Case, dtype: str) -> str:
    """Return the line that `--match` searches."""
    return f'--dir={case.direction} --dt={dtype} {format_descriptor(case.shape)}n"{case.name}"'


def _basic_regex(text: str) -> re.Pattern[str]:
    """Compile a POSIX basic expression, in which ( ) { } | + ? are special only when escaped."""

    def translate(found: re.Match[str]) -> str:
        piece = found[0]
        if piece.startswith("["):
            inner = piece[1:-1].replace("\\", "\\\\")
            inner = re.sub(r"\[:(\w+):\]|\[", lambda m: _CLASSES[m[1]] if m[1] else r"\[", inner)
            return f"[{inner}]"
        if piece.startswith("\\"):
            return piece[1] if piece[1] in "(){}|+?" else piece
        return "\\" + piece

    try:
        pattern = re.sub(r"\[\^?\]?(?:\[:\w+:\]|[^]])*+\]|\\.|[(){}|+?]|^\*", translate, text)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return re.compile(pattern)
    except KeyError as error:
        raise ArgumentError(f"{error} is no class; use {', '.join(_CLASSES)}") from None
    except (re.error, OverflowError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise ArgumentError(f"it is no POSIX basic regular expression ({reason})") from None
