"""Counter-based random numbers, for initial values and stochastic rounding.

A number depends on the seed, the table's name, the id, the column and the step, and on nothing else.
"""

import hashlib
import math

import torch

from embank.init import Constant, Init, Normal, Uniform
from embank.kernels.symbolic import Level, Value, as_value, bits_of, floor, from_bits, maximum, sqrt, to_float

VERSION = 1  # raise it with any change to the numbers that this file gives

_ONE = 127 << 23  # the bits of 1.0
_EXPONENT = 0xFF << 23
# Mantissa bits, and the float32 exponent field below which the spacing of values stops shrinking.
_FORMATS = {torch.float16: (10, 113), torch.bfloat16: (7, 8)}


def table_key(seed: int, name: str) -> int:
    """Returns the signed 64-bit key of one table's random numbers."""
    digest = hashlib.blake2b(f"{VERSION}:{seed}:{name}".encode(errors="surrogatepass"), digest_size=8)
    return int.from_bytes(digest.digest(), "little", signed=True)


def initial_value(init: Init | None, first: Value, second: Value) -> Value:
    """Traces an element's initial value. `first` and `second` stand for the fields of `init`."""
    match init:
        case Constant():
            return first
        case Uniform():
            return first + (second - first) * _fraction(_random_bits(0), 24)
        case Normal():
            # Box-Muller. The series below vectorize, where calls to a maths library would not.
            radius = sqrt(_minus_log(1 - _fraction(_random_bits(0), 24)) * 2)
            return first + second * radius * _sine((_fraction(_random_bits(1), 24) - 0.5) * math.pi)
    raise TypeError(init)


def round_stochastically(x: Value, dtype: torch.dtype) -> Value:
    """Rounds `x` to one of its two neighbours in `dtype`, at random, so that the mean is `x`."""
    if dtype not in _FORMATS:
        return x
    mantissa, least = _FORMATS[dtype]
    exponent = maximum(bits_of(x) & _EXPONENT, least << 23)
    spacing = exponent - (mantissa << 23)
    # With no more noise bits than float32 has to spare, the sum is exact.
    noise = _fraction(_random_bits(_word("step_low") + 2), 23 - mantissa)
    return floor(x * from_bits(2 * _ONE - spacing) + noise) * from_bits(spacing)


def _word(name: str, level: Level = Level.ROW) -> Value:
    return Value(name, (), level, integer=True)


def _mix(x: Value) -> Value:
    """A bijection in which every input bit flips about half of the output bits."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


def _random_bits(stream: Value | int) -> Value:
    # Two words per row, so that no two rows of a table share a sequence, even shifted.
    start = _mix(_mix(_word("id_low") ^ _word("key_low")) + as_value(stream, True) * 0x9E3779B9)
    twist = _mix((start ^ _word("key_high")) + _word("id_high"))
    return _mix((start + _word("column", Level.ELEMENT) * 0x9E3779B9) ^ twist)


def _fraction(random: Value, bits: int) -> Value:
    """Uniform in [0, 1), in steps of 2**-bits."""
    return to_float(random >> (32 - bits)) * 2.0**-bits


def _minus_log(x: Value) -> Value:
    """-ln(x) for x in (0, 1]: the exponent, plus the series of atanh on a mantissa near 1."""
    exponent = (bits_of(x) + 0x4AFB0D) & _EXPONENT  # carries where the mantissa is above sqrt(2)
    mantissa = x * from_bits(2 * _ONE - exponent)
    t = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(t * t, [2 / n for n in (1, 3, 5, 7, 9)])
    return to_float((_ONE - exponent) >> 23) * math.log(2) - t * series


def _sine(x: Value) -> Value:
    """sin(x) for |x| up to pi / 2."""
    return x * _polynomial(x * x, [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)])


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    result = as_value(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result
