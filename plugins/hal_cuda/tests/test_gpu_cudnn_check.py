"""The check of cuDNN's engines before their first use."""

import pytest

pytestmark = pytest.mark.gpu

SETUP = """
import threading, numpy as np, hal_core as hal
from hal_cuda.entries import known_answers

checks, examine = [], known_answers.examine
known_answers.examine = lambda *args: checks.append(args) or examine(*args)
gpu = hal.device("cuda")
x, w = gpu.tensor(np.ones((2, 8, 6, 6), "f4")), gpu.tensor(np.ones((4, 8, 3, 3), "f4"))

def plan():
    assert "cudnn" in hal.plan(hal.conv, x, w).entry

def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
"""


def test_only_the_engine_in_use_is_checked_and_only_by_the_first_process(python, tmp_path):
    program = f"{SETUP}\nplan()\nprint(len(checks))"
    first, second = (python(program, HAL_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert (first.stdout, second.stdout) == ("1\n", "0\n"), first.stderr + second.stderr


def test_another_version_of_cudnn_is_checked_anew(python, tmp_path):
    program = f"{SETUP}\nplan()\nprint(len(checks))"
    newer = "from hal_cuda.bindings import cudnn\ncudnn.version = lambda: 99900"
    python(program, HAL_CACHE_DIR=str(tmp_path))
    result = python(newer + program, HAL_CACHE_DIR=str(tmp_path))
    assert result.stdout == "1\n", result.stderr


@pytest.mark.parametrize("call", ["plan()", "in_a_thread(plan)"])
def test_a_check_leaves_our_capture_whole(python, tmp_path, call):
    program = f"""{SETUP}
with gpu.stream().capture() as graph:
    y = hal.add(x, 1)
    {call}
    y = hal.conv(y, w)
graph.replay()
print(len(checks), np.unique(y.numpy().round()))
"""
    result = python(program, HAL_CACHE_DIR=str(tmp_path))
    assert (result.stdout, result.stderr) == (f"1 [{2 * 8 * 9}.]\n", "")


@pytest.mark.parametrize("call", ["plan()", "in_a_thread(plan)"])
def test_a_check_leaves_pytorchs_capture_whole(python, tmp_path, call):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    program = f"""import torch{SETUP}
hal.plan(hal.conv, x, w, stride=2)  # cuDNN itself cannot start during a capture in this mode.
checks.clear()
graph, count = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
with torch.cuda.graph(graph):
    count += 1
    {call}
    count += 1
graph.replay()
print(len(checks), count.item())
"""
    result = python(program, HAL_CACHE_DIR=str(tmp_path))
    assert result.stdout == "1 2.0\n", result.stderr
