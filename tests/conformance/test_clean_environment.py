"""A newcomer's first three commands, from the wheel, outside the checkout, with no downloads."""

import pytest


@pytest.mark.long
def test_a_generated_plugin_installs_and_passes_unedited(environment):
    hal = environment.bin / "hal"
    environment.pip("install", "--no-compile", environment.source)
    environment.run(hal, "new-plugin", "acme")
    environment.pip("install", "./hal_acme")
    report = environment.run(hal, "conformance", "acme")
    assert "acme:0 (acme on the host) passed" in report
    assert "acme:softmax" in report
