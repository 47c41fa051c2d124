"""Arguments that Python or NumPy would quietly take for something else."""

import numpy as np
import pytest

import hal_core as hal

X, W = np.ones((1, 1, 4, 4), "float32"), np.ones((1, 1, 1, 1), "float32")
MASKED = np.ma.masked_array(X, X > 0)

TAKING_INTEGERS = {
    "padding": lambda ones: hal.conv(X, W, padding=ones),
    "a pair of padding": lambda ones: hal.conv(X, W, padding=[ones, ones]),
    "stride": lambda ones: hal.conv(X, W, stride=ones),
    "dilation": lambda ones: hal.Conv(W, dilation=ones),
    "window": lambda ones: hal.max_pool(X, ones),
    "shape": lambda ones: hal.device("cpu").empty(ones),
    "reshape": lambda ones: hal.from_dlpack(W).reshape(ones),
    "strides": lambda ones: hal.device("cpu").wrap(X.ctypes.data, 1, "uint8", strides=ones),
}


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
@pytest.mark.parametrize("call", TAKING_INTEGERS.values(), ids=TAKING_INTEGERS)
def test_bytes_are_no_sequence_of_integers(call, kind):
    call((1,))
    with pytest.raises(hal.ArgumentError, match="must be"):
        call(kind(b"\1"))


def test_nor_are_they_axes_and_empty_text_is_no_shape():
    with pytest.raises(hal.ArgumentError, match="sequence of integers"):
        hal.from_dlpack(X).transpose(bytes([3, 2, 1, 0]))
    with pytest.raises(hal.ArgumentError, match="sequence of integers"):
        hal.device("cpu").empty("")


class Variable:
    """Gives a masked array, as those of netCDF do."""

    def __array__(self, dtype=None, copy=None):
        return MASKED


TAKING_ARRAYS = {
    "operand": lambda sim: hal.softmax(MASKED),
    "swapped operand": lambda sim: hal.softmax(MASKED.astype(X.dtype.newbyteorder())),
    "scalar": lambda sim: hal.add(X.astype(float), np.ma.masked),
    "out": lambda sim: hal.softmax(X, out=MASKED.copy()),
    "tensor": lambda sim: sim.tensor(MASKED),
    "in lists": lambda sim: sim.tensor([[X], (MASKED,)]),
    "by __array__": lambda sim: sim.tensor(Variable()),
    "copy_from": lambda sim: sim.empty(X.shape).copy_from(MASKED),
    "from_dlpack": lambda sim: hal.from_dlpack(MASKED),
    "kernel": lambda sim: sim.kernel(print, "print")(MASKED, items=1),
    "weights": lambda sim: hal.Conv(MASKED),
    "layer": lambda sim: hal.Conv(W)(MASKED),
}


@pytest.mark.parametrize("call", TAKING_ARRAYS.values(), ids=TAKING_ARRAYS)
def test_a_masked_array_is_refused(call, sim):
    with pytest.raises(hal.ArgumentError, match=r"masked array.*filled"):
        call(sim)


def test_other_subclasses_are_taken_and_numpy_ma_stays_unloaded(python):
    python("""
        import sys
        before = "numpy.ma" in sys.modules  # NumPy 1 loads it itself.
        x = np.ones(2).view(type("Subclass", (np.ndarray,), {}))
        assert hal.add(x, hal.device("cpu").tensor([x, x])).numpy().sum() == 8
        assert ("numpy.ma" in sys.modules) == before
    """)


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_a_huge_view_of_little_memory_is_refused_before_it_is_read(python, backend):
    # In another process, since a scan of it is deaf to signals.
    program = f"""
        import faulthandler, pytest
        faulthandler.dump_traceback_later(60, exit=True)
        device = hal.device({backend!r})
        for dtype in ("<i8", ">i8", ">f8"):
            repeated = np.broadcast_to(np.ones(1, dtype), 1 << 42)
            windows = np.lib.stride_tricks.sliding_window_view(np.ones(1 << 22, dtype), 1 << 21)
            for huge in (repeated, windows):
                for source in (huge, [huge]):
                    with pytest.raises(hal.OutOfMemoryError, match="no room"):
                        device.tensor(source, "int32")
                with pytest.raises(hal.OutOfMemoryError, match="no room"):
                    hal.copy(huge, "int32")
            with pytest.raises(hal.ArgumentError, match="shape"):
                device.empty(4, "int32").copy_from(repeated)
            assert device.tensor(repeated[:3], "int32").numpy().tolist() == [1, 1, 1]
    """
    python(program, HAL_SIM_DEVICES=1)
