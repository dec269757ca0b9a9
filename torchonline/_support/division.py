"""Division in which a zero denominator gives 0."""

import numpy as np


def safe_divide(top: np.ndarray | float, bottom: np.ndarray) -> np.ndarray:
    """top / bottom, and 0 where bottom is 0."""
    return top / np.where(bottom == 0, np.inf, bottom)
