"""The `torch.compile` backend named "hal". `compiling.backend` is its entry point."""

from hal_core.integrations.torch.compiler.explaining import explain
from hal_core.integrations.torch.compiler.weights import refresh

__all__ = ["explain", "refresh"]
