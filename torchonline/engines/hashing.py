"""Random bits as pure functions of a key, for a kernel's values and int64 tensors alike.

A *word* is 64 random bits. A *key* starts a SplitMix64 sequence of words.
"""

from typing import Any, TypeVar

from torch import Tensor

from ..compiler.lanes import Lanes

Bits = TypeVar("Bits", Lanes, Tensor)
GOLDEN = 0x9E3779B97F4A7C15


def _signed(number: Any) -> Any:
    """A Python integer as the int64 with the same low bits, which is all that torch takes."""
    return (number + 2**63) % 2**64 - 2**63 if isinstance(number, int) else number


def shifted(z: Bits, count: int) -> Bits:
    """z >> `count`, with zeros shifted in. Torch would keep the sign."""
    return z >> count if isinstance(z, Lanes) else (z >> count) & (2 ** (64 - count) - 1)


def mix(z: Bits) -> Bits:
    """SplitMix64's hash of 64 bits."""
    z = (z ^ shifted(z, 30)) * _signed(0xBF58476D1CE4E5B9)
    z = (z ^ shifted(z, 27)) * _signed(0x94D049BB133111EB)
    return z ^ shifted(z, 31)


def advanced(key: Bits, count: Bits | int) -> Bits:
    """The key of the same stream without its first `count` words."""
    return key + _signed(count * _signed(GOLDEN))


def word(key: Bits, position: Bits | int) -> Bits:
    """Word `position` of the stream `key`. It serves as the key of another stream too."""
    return mix(advanced(key, position + 1))


def noise_stream(key: Bits) -> Bits:
    """The key for all of an example's random numbers except its input."""
    return mix(key ^ -1)


def sfc64(a: Bits, b: Bits, c: Bits, step: Bits | int) -> tuple[Bits, Bits, Bits, Bits]:
    """Doty-Humphrey's small fast counting generator: a word, and the next state."""
    bits = a + b + step
    return bits, b ^ shifted(b, 11), c + (c << 3), ((c << 24) | shifted(c, 40)) + bits
