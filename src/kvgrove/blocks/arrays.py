"""The array types that this package passes around."""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]  # NumPy indexes fastest with int64
Floats = NDArray[np.float64]

NO_IDS: Ids = np.empty(0, np.int64)
