"""An `onnx.backend` on `hal.jit`. This module can stand wherever a backend does."""

from hal_core.integrations._extras import require

require("onnx")

from hal_core.integrations.onnx.backend import Backend, PreparedModel  # noqa: E402
from hal_core.integrations.onnx.graph import ValueInfo  # noqa: E402
from hal_core.integrations.onnx.reading import OPERATORS  # noqa: E402

is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device

__all__ = [
    "OPERATORS",
    "Backend",
    "PreparedModel",
    "ValueInfo",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]
