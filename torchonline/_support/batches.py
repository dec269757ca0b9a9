"""The length of a batch of made-up examples, on which users' code is tried."""

import itertools
from collections.abc import Sequence


def unlike_length(least: int, widths: Sequence[int]) -> int:
    """The first prime from `least` on that divides none of the `widths`.

    So the batch's axis is told by its length, and a forgotten `keepdim` cannot broadcast by luck.
    """
    primes = (n for n in itertools.count(least) if all(n % k for k in range(2, n)))
    return next(prime for prime in primes if all(width % prime for width in widths if width))
