"""`help()` must be enough to use the API."""

import dataclasses
import doctest
import enum
import inspect
import re

import numpy as np
import pytest

import hal_core as hal

MADE_BY_THE_CORE = (hal.Device, hal.Event, hal.Graph, hal.Kernel, hal.Lease, hal.Stream, hal.Tensor)
WITH_EXAMPLES = """
    Conv Stream Stream.capture Tensor Device.tensor add conv copy device from_dlpack lease matmul
    max_pool operation options plan softmax
"""


def public():
    for name in dir(hal):
        value = getattr(hal, name)
        if getattr(value, "__module__", "").startswith("hal_core"):
            yield name, value
            for member, found in vars(value).items() if inspect.isclass(value) else ():
                is_code = inspect.isfunction(found) or isinstance(found, property)
                if is_code and (member[0] != "_" or member == "__call__"):
                    yield f"{name}.{member}", found


PUBLIC = dict(public())


def section(value, title):
    text = re.search(rf"^{title}:\n((?:    .*\n?)+)", inspect.getdoc(value), re.MULTILINE)
    return text[1] if text else ""


def gaps(value):
    if not value.__doc__:
        return ["a docstring"]
    if isinstance(value, property | enum.EnumType) or value in MADE_BY_THE_CORE:
        return []
    if inspect.isclass(value) and "__init__" not in vars(value):
        return []
    signature = inspect.signature(value)
    described = section(value, "Attributes" if dataclasses.is_dataclass(value) else "Args")
    named = re.findall(r"^    \**(\w+):", described, re.MULTILINE)
    missing = [name for name in signature.parameters if name not in (*named, "self")]
    if inspect.isroutine(value) and signature.return_annotation not in ("None", None):
        missing += [] if section(value, "Returns") else ["its result"]
    return missing


def test_every_argument_field_and_result_is_explained():
    assert {name: gaps(value) for name, value in PUBLIC.items() if gaps(value)} == {}


def test_every_error_that_is_named_exists():
    named = {
        error
        for value in PUBLIC.values()
        for error in re.findall(r"^    (\w+):", section(value, "Raises"), re.MULTILINE)
    }
    assert named - set(hal.__all__) <= {"OSError", "TypeError"}
    assert "ArgumentError" in named


def test_options_names_every_option():
    fields = [field.name for field in dataclasses.fields(hal.Options)]
    assert [name for name in fields if name not in inspect.getdoc(hal.options)] == []


@pytest.mark.parametrize(
    "name",
    sorted({*WITH_EXAMPLES.split(), *(n for n, v in PUBLIC.items() if ">>>" in (v.__doc__ or ""))}),
)
def test_the_example_gives_what_it_shows(name):
    text, names = inspect.getdoc(PUBLIC[name]), {"hal": hal, "np": np}
    example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)
