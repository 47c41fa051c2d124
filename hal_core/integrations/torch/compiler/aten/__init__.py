"""The table from ATen's operators to hal's. Importing a module fills in its rows."""

from hal_core.integrations.torch.compiler.aten import (  # noqa: F401
    indexing,
    layers,
    maps,
    pooling,
    reductions,
    shapes,
)
from hal_core.integrations.torch.compiler.aten.table import TABLE, Row

__all__ = ["TABLE", "Row"]
