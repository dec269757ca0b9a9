"""The lengths of the batches on which users' code is called."""

import itertools
from collections.abc import Sequence


def unlike_length(least: int, widths: Sequence[int]) -> int:
    """The first prime from `least` on that divides none of the `widths`.

    So the batch's axis is told by its length, and a forgotten `keepdim` cannot broadcast by luck.
    """
    primes = (n for n in itertools.count(least) if all(n % k for k in range(2, n)))
    return next(prime for prime in primes if all(width % prime for width in widths if width))


def in_whole_vectors(least: int) -> int:
    """A length from `least` on for which torch rounds all entries alike.

    Its vector loops round otherwise than their scalar tails, and this length leaves no tail.
    """
    return least + -least % 64
