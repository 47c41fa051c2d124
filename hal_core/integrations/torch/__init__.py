"""PyTorch operators that run on hal, in torch's memory and on torch's current stream."""

from hal_core.integrations._extras import require

require("torch")

from hal_core.integrations.torch.compiler import explain, refresh  # noqa: E402
from hal_core.integrations.torch.functional import conv, log_softmax, softmax  # noqa: E402
from hal_core.integrations.torch.modules import convert, revert  # noqa: E402
from hal_core.integrations.torch.placement import current_stream, torch_device  # noqa: E402

__all__ = [
    "conv",
    "convert",
    "current_stream",
    "explain",
    "log_softmax",
    "refresh",
    "revert",
    "softmax",
    "torch_device",
]
