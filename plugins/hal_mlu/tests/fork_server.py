"""Runs each test that it is sent in a child of its own, which is cheaper than a new interpreter.

It reads a job from each line of its input, and answers null or the output of the failure.
"""

import json
import os
import runpy
import signal
import sys
import tempfile
import traceback
import warnings

import importlib_metadata  # noqa: F401
import pytest  # noqa: F401

import hal_core

_PATIENCE_SECONDS = 240
_PASSED = 42  # Not 0, which a library's own exit() could give.


def run(job):
    os.environ.clear()
    os.environ.update(job["environment"])
    signal.alarm(_PATIENCE_SECONDS)
    warnings.simplefilter("error", hal_core.HalWarning)
    try:
        runpy.run_path(job["path"])[job["function"]](**job["parameters"])
    except BaseException as error:
        print("".join(traceback.format_exception(error)))
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        for name, value in frame.f_locals.items():
            print(f"  {name} = {value!r:.600}")
        return 1
    return _PASSED


def serve():
    for name in hal_core.__all__:
        getattr(hal_core, name)
    for line in sys.stdin:
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            child = os.fork()
            if not child:
                status = 1
                try:
                    os.dup2(output.fileno(), 1)
                    os.dup2(output.fileno(), 2)
                    status = run(json.loads(line))
                    sys.stdout.flush()
                finally:
                    os._exit(status)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            output.seek(0)
            failure = None if status == _PASSED else f"{output.read()}\nexit status {status}"
        print(json.dumps(failure), flush=True)


if __name__ == "__main__":
    serve()
