"""The activations of ``torch.nn.functional``, with their settings as further operands."""

import math

from lanewise.compiler.lane.builder import Scalar
from lanewise.compiler.lane.functions.exact import clamp
from lanewise.compiler.lane.functions.exponential import exp, expm1, log1p, tanh
from lanewise.compiler.lane.functions.floats import at_least, at_most, fma, where
from lanewise.compiler.lane.functions.special import ndtr
from lanewise.compiler.lane.functions.table import of_floats, of_numbers

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
GELU_SLOPE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@of_numbers
def relu(x: Scalar) -> Scalar:
    return at_least(x, 0)


@of_numbers
def relu6(x: Scalar) -> Scalar:
    return at_most(relu(x), 6)


@of_numbers
def hardtanh(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return clamp(x, low, high)


@of_floats
def leaky_relu(x: Scalar, slope: Scalar) -> Scalar:
    return where(x > 0, x, x * slope)


@of_floats
def elu(x: Scalar, alpha: Scalar) -> Scalar:
    return where(x > 0, x, expm1(x) * alpha)


@of_floats
def celu(x: Scalar, alpha: Scalar) -> Scalar:
    return where(x > 0, x, expm1(x * (1 / alpha)) * alpha)


@of_floats
def selu(x: Scalar) -> Scalar:
    return where(x > 0, x * SELU_SCALE, expm1(x) * (SELU_ALPHA * SELU_SCALE))


@of_floats
def softplus(x: Scalar, beta: Scalar, threshold: Scalar) -> Scalar:
    scaled = x * beta
    return where(scaled > threshold, x, log1p(exp(scaled)) / beta)


@of_floats
def logsigmoid(x: Scalar) -> Scalar:
    return at_most(x, 0) - log1p(exp(-abs(x)))


@of_floats
def silu(x: Scalar) -> Scalar:
    return x / (1 + exp(-x))


@of_floats
def mish(x: Scalar) -> Scalar:
    """x tanh(log(1 + e)) for e = exp(x), which is x g / (g + 2) for g = e (e + 2)."""
    grown = exp(at_most(x, 21))
    grown = fma(grown, grown, grown + grown)
    return x * (grown / (grown + 2))


@of_floats
def gelu(x: Scalar) -> Scalar:
    return x * ndtr(x)


@of_floats
def gelu_tanh(x: Scalar) -> Scalar:
    """x (1 + tanh(u)) / 2, which is x sigmoid(2u)."""
    return x / (1 + exp(x * fma(x * x, -2 * GELU_SLOPE * GELU_CUBIC, -2 * GELU_SLOPE)))


@of_floats
def hardsigmoid(x: Scalar) -> Scalar:
    return relu6(x + 3) / 6


@of_floats
def hardswish(x: Scalar) -> Scalar:
    return x * relu6(x + 3) / 6


@of_floats
def softsign(x: Scalar) -> Scalar:
    return x / (abs(x) + 1)


@of_floats
def tanhshrink(x: Scalar) -> Scalar:
    return x - tanh(x)


@of_floats
def hardshrink(x: Scalar, radius: Scalar) -> Scalar:
    return where(abs(x) <= radius, 0, x)


@of_floats
def softshrink(x: Scalar, radius: Scalar) -> Scalar:
    return where(x > radius, x - radius, where(x < -radius, x + radius, x * 0))
