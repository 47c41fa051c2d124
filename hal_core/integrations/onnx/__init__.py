"""An `onnx.backend` for convolutional networks. This module can stand wherever a backend does."""

from hal_core.integrations._extras import require

require("onnx")

from hal_core.integrations.onnx.backend import OPERATORS, Backend, PreparedModel  # noqa: E402

is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device

__all__ = [
    "OPERATORS",
    "Backend",
    "PreparedModel",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]
