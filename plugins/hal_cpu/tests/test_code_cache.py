"""Machine code on disk is reused, and never run unless it is sound."""

import ctypes
import os
import shutil
import stat
from pathlib import Path

import pytest

import hal_core as hal
import hal_cpu
from hal_core.contract import BoundedCache
from hal_cpu.jit import cache, compiler
from hal_cpu.jit.forms import GENERIC
from hal_cpu.jit.linker import MachineCode


def constant(module, number):
    with module.function("main", 0) as code:
        code.give(number)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """`call(n)` runs a kernel as a new process would, and `compiled` counts compilations."""

    class Store:
        folder, compiled = tmp_path / "cache/cpu", 0

        def files(self):
            return list(self.folder.glob("*.bin"))

        def call(self, number, form=GENERIC):
            monkeypatch.setattr(cache, "_loaded", BoundedCache(4))
            code = cache.kernel(form, constant, number)
            return ctypes.CFUNCTYPE(ctypes.c_int64)(code.address)()

    def counted(*arguments, compile_object=compiler.compile_object):
        Store.compiled += 1
        return compile_object(*arguments)

    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "compile_object", counted)
    return Store()


def test_stored_code_is_reused_and_private(store):
    assert [store.call(7), store.call(7), store.compiled] == [7, 7, 1]
    (file,) = store.files()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (store.folder, file)] == [0o700, 0o600]


def test_code_for_another_processor_is_not_reused(store):
    store.call(7)
    store.call(7, GENERIC._replace(needs="another feature"))
    assert store.compiled == 2


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def replace_by_link(file):
    file.symlink_to(file.rename(file.parent.parent / "elsewhere"))


def replace_by_pipe(file):
    file.unlink()
    os.mkfifo(file)


@pytest.mark.parametrize(
    "spoil",
    [
        flip_a_bit,
        replace_by_link,
        replace_by_pipe,
        pytest.param(lambda file: file.write_bytes(b""), id="empty"),
        pytest.param(lambda file: file.write_bytes(file.read_bytes()[:-9]), id="cut short"),
        pytest.param(lambda file: file.chmod(0o620), id="writable by the group"),
        pytest.param(lambda file: file.chmod(0o602), id="writable by all"),
    ],
)
def test_a_spoilt_file_is_compiled_anew_and_replaced(store, spoil):
    store.call(7)
    spoil(*store.files())
    assert [store.call(7), store.call(7), store.compiled] == [7, 7, 2]


def test_another_users_file_is_not_run(store, monkeypatch):
    store.call(7)
    someone_else = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    assert [store.call(7), store.compiled] == [7, 2]


def test_one_kernels_file_cannot_pass_for_anothers(store):
    store.call(7)
    (seven,) = store.files()
    store.call(8)
    (eight,) = set(store.files()) - {seven}
    shutil.copy(seven, eight)
    assert store.call(8) == 8


def test_an_unwritable_folder_costs_one_warning(store):
    store.folder.parent.write_text("a file where the folder should be")
    with pytest.warns(hal.HalWarning, match="HAL_CACHE_DIR") as caught:
        assert [store.call(7), store.call(8)] == [7, 8]
    assert len(caught) == 1


def test_any_change_to_a_generator_changes_the_key(store, tmp_path, monkeypatch):
    copy = shutil.copytree(Path(hal_cpu.__file__).parent, tmp_path / "package")
    monkeypatch.setattr(cache, "_PACKAGE", copy)
    monkeypatch.setattr(cache, "generator_version", cache.generator_version.__wrapped__)
    store.call(7)
    for compiled, name in enumerate(["kernels/softmax.py", "jit/builder.py"], 2):
        with open(copy / name, "a") as source:
            source.write("# changed\n")
        assert [store.call(7), store.compiled] == [7, compiled]


def test_generators_depend_on_no_source_that_the_key_misses():
    package = Path(hal_cpu.__file__).parent
    imported = {
        line.split()[1]
        for folder in ("jit", "kernels")
        for path in (package / folder).glob("*.py")
        for line in path.read_text().splitlines()
        if line.strip().startswith(("from hal_cpu", "import hal_cpu"))
    }
    assert {tuple(name.split(".")[1:2]) for name in imported} == {("jit",), ("kernels",)}


def test_code_that_the_memory_cache_forgot_still_runs_for_its_owner(store, monkeypatch):
    monkeypatch.setattr(cache, "_loaded", BoundedCache(2))
    kept = cache.kernel(GENERIC, constant, 100)
    for number in range(6):
        cache.kernel(GENERIC, constant, number)
    assert len(cache._loaded) == 2
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(kept.address)() == 100


def test_a_second_process_generates_nothing(python, tmp_path):
    program = """
        from hal_cpu.jit import cache
        generated, generate = [], cache.generate
        cache.generate = lambda *arguments: generated.append(1) or generate(*arguments)
        print(hal.add(np.ones(3, "f"), 1).numpy().sum(), bool(generated))
    """
    assert python(program, HAL_CACHE_DIR=tmp_path) == "6.0 True"
    assert python(program, HAL_CACHE_DIR=tmp_path) == "6.0 False"


@pytest.mark.skipif(
    GENERIC.triple != "x86_64-unknown-linux-gnu", reason="elsewhere LLVM links all code"
)
def test_a_process_with_a_warm_cache_never_loads_llvm(python, tmp_path):
    program = """
        y = hal.log_softmax(np.zeros(4, "f"), stream=hal.device("cpu").stream())
        print(np.allclose(y.numpy(), -np.log(4)), "llvmlite.binding" in sys.modules)
    """
    assert python(program, HAL_CACHE_DIR=tmp_path) == "True True"
    assert python(program, HAL_CACHE_DIR=tmp_path) == "True False"


def test_llvm_links_code_that_has_writable_data():
    text = """
        @count = global i64 40
        define i64 @main() { %old = atomicrmw add ptr @count, i64 1 monotonic  ret i64 %old }
    """
    code = MachineCode(compiler.compile_object(text, GENERIC))
    count = ctypes.CFUNCTYPE(ctypes.c_int64)(code.address)
    assert [count(), count()] == [40, 41]
