"""What plugins would otherwise each write for themselves."""

from hal_core.contract.toolkit.axes import merge_axes
from hal_core.contract.toolkit.helpers import Helper

__all__ = ["Helper", "merge_axes"]
