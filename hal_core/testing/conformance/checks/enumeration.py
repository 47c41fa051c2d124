"""Loading the plugin and listing its devices, and the start and end of a process."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from hal_core.testing.conformance.catalog import (
    ConformanceError,
    Finding,
    check,
    native,
    require,
    unsupported,
)
from hal_core.testing.conformance.processes import child_environment, describe_death, python_command
from hal_core.testing.conformance.subject import Subject

_PROBE = Path(__file__).parent.parent / "probe.py"
_HEAVY = {"cupy", "jax", "llvmlite", "numpy", "pyopencl", "scipy", "tensorflow", "torch"}


@check("enumeration.light_import")
def loading_the_plugin_loads_nothing_heavy(subject: Subject) -> Finding:
    heavy = _HEAVY.intersection(_ask(subject, "imports")[0])
    require(
        not heavy,
        f"loading the plugin imports {', '.join(sorted(heavy))}, which every program then pays "
        "for; import it inside the hook that needs it",
    )
    return native()


@check("enumeration.identity")
def a_device_is_described_and_keeps_its_uuid(subject: Subject) -> Finding:
    info = subject.info
    require(info.name, "the device has no name")
    for field in ("compute_units", "cores", "clock_mhz", "total_memory"):
        value = getattr(info, field)
        require(value is None or value > 0, f"{field} is {value}; what is unknown must be None")
    try:
        json.dumps(dict(info.extra))
    except (TypeError, ValueError) as error:
        raise ConformanceError(f"`extra` is not fit for JSON: {error}") from None
    here, there = [one.uuid for one in subject.plugin.devices()], _ask(subject, "uuids")[0]
    require(here == there, f"the UUIDs are {here} in this process, but {there} in another")
    return native(f"{info.name}, {info.uuid}")


@check("enumeration.visibility")
def a_visibility_variable_leaves_the_named_device_alone_visible(subject: Subject) -> Finding:
    variables = subject.plugin.info.visibility_variables
    if not variables:
        return unsupported("it has no visibility variable, so `hal run` cannot hide its devices")
    info = subject.info
    for value, expected in ((info.visibility_token or info.uuid, [info.uuid]), ("", [])):
        found, _ = _ask(subject, "uuids", dict.fromkeys(variables, value))
        require(found == expected, f"{variables[0]}={value!r} shows {found}, not {expected}")
    return native(", ".join(variables))


@check("enumeration.no_context")
def looking_at_a_device_does_not_open_it(subject: Subject) -> Finding:
    signs, _ = _ask(subject, "contexts")
    require(not signs, f"listing devices, their load and libraries made a context: {signs}")
    return native()


@check("enumeration.fork")
def a_child_forked_after_enumeration_can_use_the_device(subject: Subject) -> Finding:
    if not hasattr(os, "fork"):
        return unsupported("this system has no fork")
    status, errors = _ask(subject, "fork")
    require(
        status == 0,
        "a child forked after enumeration could not use the device, so enumeration may have "
        f"started the driver: {describe_death(status, errors)}",
    )
    return native()


@check("enumeration.usage")
def the_load_is_within_its_ranges(subject: Subject) -> Finding:
    usage, total = subject.plugin.usage(subject.info), subject.info.total_memory
    free, busy = usage.free_memory, usage.utilization
    require(free is None or 0 <= free <= (total or free), f"{free} bytes are free, out of {total}")
    require(busy is None or 0 <= busy <= 1, f"utilization is {busy}, but must be from 0 to 1")
    known = [name for name, value in vars(usage).items() if value is not None]
    return native(", ".join(known)) if known else unsupported("hal_device_usage reports nothing")


@check("enumeration.libraries")
def libraries_have_names_of_their_own(subject: Subject) -> Finding:
    libraries = subject.plugin.libraries()
    if not libraries:
        return unsupported("hal_libraries lists no vendor library")
    names = [library.name for library in libraries]
    require(all(names) and len(set(names)) == len(names), f"the libraries' names are {names}")
    for library in libraries:
        require(
            library.version is None or (isinstance(library.version, str) and library.version),
            f"{library.name} has the version {library.version!r}, which is neither text nor None",
        )
    return native(", ".join(f"{one.name} {one.version or '(no version)'}" for one in libraries))


@check("process.exit")
def a_process_ends_quietly_with_work_still_queued(subject: Subject) -> Finding:
    _, errors = _ask(subject, "leave")
    require("Traceback" not in errors and "Exception ignored" not in errors, f"at exit: {errors}")
    return native()


def _ask(
    subject: Subject, question: str, settings: dict[str, str] | None = None
) -> tuple[Any, str]:
    """Return a fresh process's answer, and its standard error."""
    command = python_command(str(_PROBE), question, subject.info.backend, str(subject.info.index))
    try:
        ended = subprocess.run(
            command,
            env=child_environment(settings),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=2 * subject.patience,
        )
    except subprocess.TimeoutExpired as error:
        raise ConformanceError(f"a fresh process had not ended after {error.timeout:g} s") from None
    answers = [line for line in ended.stdout.splitlines() if line.startswith("answer ")]
    require(ended.returncode == 0 and answers, describe_death(ended.returncode, ended.stderr))
    return json.loads(answers[-1].removeprefix("answer ")), ended.stderr
