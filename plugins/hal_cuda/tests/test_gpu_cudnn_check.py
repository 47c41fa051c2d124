"""The check of cuDNN's engines before their first use."""

import numpy as np
import pytest

import hal_core as hal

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


def test_an_engine_that_hides_its_tf32_is_refused(gpu, python):
    if gpu.info.capability < (8, 0):
        pytest.skip("this GPU has no TF32")
    program = """
        import numpy as np, hal_core as hal
        from hal_cuda.entries.cudnn_graph import Engine, Note

        has = Engine.has
        Engine.has = lambda self, *notes: has(self, *set(notes) - {Note.TENSOR_CORE})
        gpu, value = hal.device("cuda"), np.float32(1 + 2**-12)
        x = gpu.tensor(np.full((8, 64, 64, 64), value))
        w = gpu.tensor(np.eye(64, dtype="f4").reshape(64, 64, 1, 1))
        refusals = []
        for candidate in hal.plan(hal.conv, x, w).candidates:
            try:
                with hal.options(entry=candidate.name):
                    assert abs(hal.conv(x, w).numpy() - value).max() < 2**-13, candidate.name
            except hal.UnsupportedError as refusal:
                refusals.append(str(refusal))
        assert any("it rounds more than it declares" in each for each in refusals), refusals
    """
    result = python(program)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("channels", "taps", "stride"), [(3, 7, 2), (256, 3, 1), (128, 3, 2)])
def test_cudnns_first_choice_for_a_common_layer_can_be_checked(gpu, dtype, channels, taps, stride):
    x, w = gpu.empty((32, 56, 56, channels), dtype), gpu.empty((128, taps, taps, channels), dtype)
    geometry = {"stride": stride, "padding": taps // 2, "layout": "channels_last"}
    y = gpu.empty(hal.conv_output_shape(x.shape, w.shape, **geometry), dtype)
    for operation, args, epilogue in (
        (hal.conv, (x, w), {}),
        (hal.conv, (x, w, gpu.empty(128, dtype)), {"activation": "relu"}),
        (hal.conv_backward_data, (y, w, x.shape), {}),
        (hal.conv_backward_weights, (x, y, w.shape), {}),
    ):
        candidates = hal.plan(operation, *args, **geometry, **epilogue).candidates
        first = next(each.name for each in candidates if each.name.startswith("cuda:cudnn"))
        try:
            with hal.options(entry=first):
                assert hal.plan(operation, *args, **geometry, **epilogue).entry == first
        except hal.UnsupportedError as refusal:
            # Some weight gradients do sum in half precision, or in TF32.
            assert operation is hal.conv_backward_weights, refusal
            assert "it rounds more than it declares" in str(refusal)
