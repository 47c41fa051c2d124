"""The pytest plugin. pytest imports it wherever hal-core is installed, so it loads nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from hal_core.testing.simulator import Simulator


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", 'hal_sim(count=2, memory="4GiB"): the devices of the hal_sim fixture'
    )


@pytest.fixture
def hal_sim(request: pytest.FixtureRequest) -> Iterator[Simulator]:
    """Fresh simulated accelerators, which the test can stall, load and break."""
    from hal_core.testing.simulator import simulate

    marker = request.node.get_closest_marker("hal_sim")
    args, kwargs = (marker.args, marker.kwargs) if marker else ((), {})
    with simulate(*args, **kwargs) as simulator:
        yield simulator
