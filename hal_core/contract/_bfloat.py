"""bfloat16. It has a module of its own because ml_dtypes can take longer to load than all else."""

from typing import Any

import ml_dtypes
import numpy as np

bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
