"""The operations that kernels and generated rules are written in, here for plain numbers.

`lanes.py` gives each of them a version for several replicas at once.
"""

import math
from typing import Any

Value = Any  # a float, or lanes of floats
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


def power(x: Value, exponent: Value) -> Value:
    return math.pow(x, exponent)
