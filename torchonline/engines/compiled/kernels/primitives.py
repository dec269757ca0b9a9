"""The operations that kernels and generated rules are written in, here for plain numbers.

`lanes.py` gives each of them a version for several replicas at once.
"""

import math
from typing import Any

from numpy import float32, float64, int32, uint64

Value = Any  # a number, or lanes of numbers
Slots = Any  # an indexable run of values


def where(condition: Value, yes: Value, no: Value) -> Value:
    return yes if condition else no


def fma(a: Value, b: Value, c: Value) -> Value:
    return a * b + c


def sqrt(x: Value) -> Value:
    return math.sqrt(x)


def fabs(x: Value) -> Value:
    return math.fabs(x)


def floor(x: Value) -> Value:
    return x // 1.0


def exp(x: Value) -> Value:
    return math.exp(x)


def expm1(x: Value) -> Value:
    return math.expm1(x)


def log(x: Value) -> Value:
    return math.log(x)


def log1p(x: Value) -> Value:
    return math.log1p(x)


def sin(x: Value) -> Value:
    return math.sin(x)


def cos(x: Value) -> Value:
    return math.cos(x)


def atan2(y: Value, x: Value) -> Value:
    return math.atan2(y, x)


def fmod(x: Value, y: Value) -> Value:
    return math.fmod(x, y)


def power(x: Value, exponent: Value) -> Value:
    return math.pow(x, exponent)


def as_single(integer: Value) -> Value:
    return float32(int32(integer))


def as_double(single: Value) -> Value:
    return float64(single)


def low_half(word: Value) -> Value:
    """Of a uint64, as an int32."""
    return int32(word)


def bits_of(single: Value) -> Value:
    return float32(single).view(int32)


def single_from_bits(bits: Value) -> Value:
    return int32(bits).view(float32)


def double_from_bits(word: Value) -> Value:
    return uint64(word).view(float64)
