import numpy as np
from numpy.typing import NDArray

OPERATIONS: tuple[str, ...]

def evaluate(code: NDArray[np.int32], registers: NDArray[np.int64]) -> None: ...
