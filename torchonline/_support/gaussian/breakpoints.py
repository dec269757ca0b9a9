"""Where a function of one variable has its kinks and jumps."""

from collections.abc import Callable

import numpy as np

_REACH, _CELLS = 20.0, 2**15  # so that a window of width 0.0003 holds a node
_TOLERANCE = 3e-7  # above the noise of a function that computes in float32
_NARROW = 1e-3  # no smooth function worth the name needs cells this small
_MOST_CELLS, _MOST_POINTS = 4096, 12


def find_breakpoints(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Halve the cells that a polynomial does not fit, and see where they end up.

    Of more than 12 points, those nearest to 0 are kept.
    """
    nodes = np.cos(np.pi * np.arange(8) / 7)
    highest_terms = np.linalg.inv(np.polynomial.chebyshev.chebvander(nodes, 7))[-2:]
    width = 2 * _REACH / _CELLS
    # The odd offset keeps round numbers off the cells' edges, where a kink would not show.
    centres = width * (np.arange(_CELLS) + 0.318309886) - _REACH
    found: list[float] = []
    while len(centres) and width > 1e-12:
        values = function(centres[:, None] + width / 2 * nodes)
        misfit = np.abs(np.einsum("cn,tn->ct", values, highest_terms)).sum(1)
        centres = centres[misfit > _TOLERANCE * np.maximum(1, np.abs(values).max(1))]
        if width < _NARROW:
            coarser = [x for x in found if not (np.abs(centres - x) < 2 * _NARROW).any()]
            found = [*coarser, *centres[np.diff(centres, prepend=-np.inf) > 4 * width]]
        if 2 * len(centres) > _MOST_CELLS:
            break
        width /= 2
        centres = (centres[:, None] + [-width / 2, width / 2]).ravel()
    return np.sort(sorted(found, key=abs)[:_MOST_POINTS])
