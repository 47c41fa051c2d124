"""What `hal new-plugin` wrote for contract version 1 stands for every plugin written then.

If this fails, mend the contract or the core. Never edit `frozen/`.
"""

from pathlib import Path

import numpy as np
import pytest

import hal_core as hal
from hal_core.testing.conformance import Status, run_conformance

pytestmark = pytest.mark.long

FROZEN = Path(__file__).parent / "frozen" / "hal_frozen"


def test_it_still_passes_the_suite(install):
    install(FROZEN)
    areas = ["enumeration", "memory", "copies", "streams", "events", "ordering", "graphs", "launch"]
    report = run_conformance("frozen", only=[*areas, "softmax.*.float32", "conv.same_padding"])
    assert [result for result in report.results if result.status is Status.FAILED] == []
    native = {result.name for result in report.results if result.status is Status.NATIVE}
    assert {"memory.allocate", "copies.to_device", "softmax.forward.float32"} <= native


def test_its_entry_still_serves_a_program(install):
    install(FROZEN)
    x = hal.device("frozen").tensor(np.log(np.array([[1, 3]], np.float32)))
    np.testing.assert_allclose(hal.softmax(x).numpy(), [[0.25, 0.75]], rtol=1e-6)
