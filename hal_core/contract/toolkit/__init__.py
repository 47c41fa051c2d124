"""What plugins would otherwise each write for themselves."""

from hal_core.contract.toolkit.axes import merge_axes
from hal_core.contract.toolkit.helpers import Helper
from hal_core.contract.toolkit.modules import entries_by_module

__all__ = ["Helper", "entries_by_module", "merge_axes"]
