import os

import numpy as np
import pytest

from hal_core.contract import TensorSpec
from hal_core.contract.toolkit import Helper, merge_axes


def spec(array):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return TensorSpec(shape=array.shape, strides=strides, dtype=array.dtype, alignment=4)


CUBE = np.zeros((2, 3, 4), "float32")


@pytest.mark.parametrize(
    ("arrays", "shape", "strides"),
    [
        ([CUBE.T, CUBE.T], (24,), [(1,), (1,)]),
        ([np.broadcast_to(CUBE[0, 0], CUBE.shape), CUBE], (6, 4), [(0, 1), (4, 1)]),
        ([CUBE[:, :1, :2], CUBE[:, 1:2, ::2]], (2, 2), [(12, 1), (12, 2)]),
        ([CUBE[0, 0, 0, ...]], (1,), [(1,)]),
    ],
)
def test_axes_merge_only_where_every_operand_allows(arrays, shape, strides):
    merged = merge_axes([spec(array) for array in arrays])
    assert [(one.shape, one.strides) for one in merged] == [(shape, s) for s in strides]


@pytest.fixture
def probe(tmp_path):
    """Make a function in a file of its own, as a helper needs."""

    def make(body):
        path, scope = tmp_path / "probe.py", {}
        path.write_text(f"import os, time\ndef probe(*arguments):\n    {body}\n")
        exec(compile(path.read_text(), path, "exec"), scope)
        return scope["probe"]

    return make


def test_a_helper_answers_from_another_process_whatever_it_prints(probe):
    function = probe("os.write(1, b'noise'); return os.getpid(), os.environ['A'], arguments")
    with Helper(function, "é", 2, variables={"A": "b"}) as helper:
        pid, *rest = helper.answer()
    assert (pid != os.getpid(), rest) == (True, ["b", ["é", 2]])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise KeyError('x')", "it failed: KeyError: 'x'"),
        ("os.kill(os.getpid(), 9)", "crashed with signal 9"),
    ],
)
def test_a_helper_that_fails_says_how(probe, body, message):
    with Helper(probe(body)) as helper, pytest.raises(OSError, match=message):
        helper.answer()


def test_a_helper_that_hangs_is_given_up(probe):
    helper = Helper(probe("time.sleep(600)"), seconds=0.1)
    with helper, pytest.raises(OSError, match=r"did not answer within 0\.1 s"):
        helper.answer()
