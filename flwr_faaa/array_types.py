"""Type aliases that several packages share."""

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
