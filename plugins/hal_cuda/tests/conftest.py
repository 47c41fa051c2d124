"""Stand-ins for NVML and the CUDA driver, and ways to reach a real GPU."""

import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pynvml
import pytest

import hal_core as hal
from hal_cuda.nvml import shut_down

GIB = 1 << 30


@dataclass
class Card:
    uuid: str
    name: str = "NVIDIA A100"
    bus: int = 0
    capability: tuple = (8, 0)
    multiprocessors: int = 108
    cores: int = 6912
    total: int = 40 * GIB
    free: int = 39 * GIB
    load: int = 0
    processes: tuple = ()
    slices: list = field(default_factory=list)
    refusals: dict = field(default_factory=dict)
    """NVML's error code for each function that fails on this card."""


class FakeNvml:
    """Answers as NVML does, and only between nvmlInit and nvmlShutdown."""

    def __init__(self):
        self.cards = []
        self.cuda = 13000
        self.init_error = None
        self.sessions = 0
        self.starts = 0

    def add(self, number, **facts):
        facts.setdefault("bus", len(self.cards))
        self.cards.append(Card(f"GPU-{_uuid(number)}", **facts))
        return self.cards[-1]

    def add_slice(self, card, number, **facts):
        card.slices.append(Card(f"MIG-{_uuid(number)}", f"{card.name} MIG 3g.20gb", **facts))
        return card.slices[-1]

    def install(self, monkeypatch):
        monkeypatch.setattr(pynvml, "nvmlInit", self._init)
        for name, answer in self._answers().items():
            monkeypatch.setattr(pynvml, name, self._guarded(name, answer))

    def _init(self):
        if self.init_error:
            raise pynvml.NVMLError(self.init_error)
        self.sessions += 1
        self.starts += 1

    def _shutdown(self):
        self.sessions -= 1

    def _guarded(self, name, answer):
        def call(*args):
            assert self.sessions > 0, f"{name} was called outside a session"
            if args and isinstance(args[0], Card) and name in args[0].refusals:
                raise pynvml.NVMLError(args[0].refusals[name])
            try:
                return answer(*args)
            except LookupError:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND) from None

        return call

    def _answers(self):
        return {
            "nvmlShutdown": self._shutdown,
            "nvmlSystemGetDriverVersion": lambda: "580.1",
            "nvmlSystemGetCudaDriverVersion": lambda: self.cuda,
            "nvmlSystemGetProcessName": lambda pid: {41: "trainer"}[pid],
            "nvmlDeviceGetCount": lambda: len(self.cards),
            "nvmlDeviceGetHandleByIndex": lambda index: self.cards[index],
            "nvmlDeviceGetHandleByUUID": lambda uuid: {
                one.uuid: one for card in self.cards for one in (card, *card.slices)
            }[uuid],
            "nvmlDeviceGetUUID": lambda card: card.uuid,
            "nvmlDeviceGetName": lambda card: card.name,
            "nvmlDeviceGetPciInfo": lambda card: SimpleNamespace(
                domain=0, bus=card.bus, device=0, busId=f"0000:{card.bus:02x}:00.0"
            ),
            "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
            "nvmlDeviceGetNumGpuCores": lambda card: card.cores,
            "nvmlDeviceGetMaxClockInfo": lambda card, clock: 1410,
            "nvmlDeviceGetMemoryInfo": lambda card: card,
            "nvmlDeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=card.load),
            "nvmlDeviceGetComputeRunningProcesses": lambda card: [
                SimpleNamespace(pid=pid, usedGpuMemory=memory) for pid, memory in card.processes
            ],
            "nvmlDeviceGetMigMode": lambda card: [int(bool(card.slices))] * 2,
            "nvmlDeviceGetMaxMigDeviceCount": lambda card: 7,
            "nvmlDeviceGetMigDeviceHandleByIndex": lambda card, index: card.slices[index],
        }


def _uuid(number):
    return f"{number:02x}abcdef-0000-4000-8000-0123456789ab"


@pytest.fixture
def nvml(monkeypatch):
    """A machine with a driver and CuPy, to which a test adds cards."""
    shut_down()
    fake = FakeNvml()
    fake.install(monkeypatch)
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: ModuleSpec(name, None) if name == "cupy" else find(name, *rest),
    )
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_MPS_PIPE_DIRECTORY"):
        monkeypatch.delenv(name, raising=False)
    yield fake
    shut_down()


@pytest.fixture
def build_library():
    """Compile C into a shared library."""
    if sys.platform != "linux" or shutil.which("cc") is None:
        pytest.skip("needs Linux and a C compiler")

    def build(path, source):
        path.parent.mkdir(parents=True, exist_ok=True)
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-xc", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)

    return build


@pytest.fixture
def cuda_shows(build_library, tmp_path, monkeypatch):
    """Give child processes a CUDA driver that shows these cards, in this order."""

    def install(*cards, init_status=0):
        rows = ",".join(
            '{{"{}", "{}", {}ull, {}, {}, {}}}'.format(
                "".join(f"\\x{byte:02x}" for byte in bytes.fromhex(card.uuid[4:].replace("-", ""))),
                card.name,
                card.total - GIB // 2,
                card.multiprocessors,
                *card.capability,
            )
            for card in cards
        )
        source = f"""
            #include <string.h>
            struct {{ const char *uuid, *name; size_t memory; int units, major, minor; }}
                cards[] = {{{rows or "{0}"}}};
            int cuInit(int flags) {{ return {init_status}; }}
            int cuDeviceGetCount(int *to) {{ *to = {len(cards)}; return 0; }}
            int cuDeviceGetUuid_v2(char *to, int i) {{ memcpy(to, cards[i].uuid, 16); return 0; }}
            int cuDeviceGetName(char *to, int n, int i) {{ strcpy(to, cards[i].name); return 0; }}
            int cuDeviceTotalMem_v2(size_t *to, int i) {{ *to = cards[i].memory; return 0; }}
            int cuDeviceGetAttribute(int *to, int key, int i) {{
                *to = key == 16 ? cards[i].units : key == 75 ? cards[i].major
                    : key == 76 ? cards[i].minor : 1000000;
                return 0;
            }}"""
        build_library(tmp_path / "driver" / "libcuda.so.1", source)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "driver"), prepend=os.pathsep)

    return install


@pytest.fixture
def python():
    """Run a program in a process of its own."""

    def run(program, **variables):
        return subprocess.run(
            [sys.executable, "-c", textwrap.dedent(program)],
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            timeout=240,
        )

    return run


@pytest.fixture
def gpu():
    """The real GPU, in tests that are marked as needing one."""
    return hal.device("cuda")


@pytest.fixture
def one_card_cases():
    """Settings of CUDA_VISIBLE_DEVICES, and the count that driver 580 gave on a one-GPU machine."""

    def cases(uuid):
        digits, prefix = uuid[4:], uuid[:9]
        one = ["0", " 0", "0 ", "0,", "0, 1", "0,1", "0,-1", "0gpu", "+0", "-0", "00", "4294967296"]
        one += [uuid, prefix, f"{prefix}-", f"GPU-{digits.upper()}", f"0,{uuid}", f"{uuid},0"]
        one += [f"{uuid} ", f"{uuid}x", f"{uuid},junk", f"GPU-{digits.replace('-', '')}"]
        none = ["", " ", "-1", ",0", "1,0", "all", "NoDevFiles", '"0"', "0,0", "0,0x", "MIG-X"]
        none += [f"gpu-{digits}", f" {uuid}", "GPU-", f"{prefix}x", f"{prefix} "]
        none += [f"{uuid},{uuid}", f"{uuid},{prefix}"]
        return dict.fromkeys(one, 1) | dict.fromkeys(none, 0)

    return cases
