"""The table from ONNX's operators to the public API. ONNX's function bodies give the rest."""

from hal_core.integrations.onnx.graph import Operator
from hal_core.integrations.onnx.operators import (
    attention,
    control,
    elementwise,
    host,
    indexing,
    layers,
    quantized,
    recurrent,
    reductions,
    resampling,
    shapes,
    windows,
)

TABLE: dict[str, Operator] = {
    **attention.TABLE,
    **control.TABLE,
    **elementwise.TABLE,
    **host.TABLE,
    **indexing.TABLE,
    **layers.TABLE,
    **quantized.TABLE,
    **recurrent.TABLE,
    **reductions.TABLE,
    **resampling.TABLE,
    **shapes.TABLE,
    **windows.TABLE,
}
