"""Elementwise ATen operations as expressions. Truth values are 0.0 and 1.0.

Names in braces are the operation's arguments, as in its schema.
"""

from typing import Any

_GAUSSIAN_CDF = "0.5 * erfc(-0.7071067811865476 * {self})"
_SIGN = "where({self} < 0.0, -1.0, {self} > 0.0)"
_SIGMOID = "1.0 / (1.0 + exp(-{self}))"
_AND, _OR = "({self} != 0.0) * ({other} != 0.0)", "maximum({self} != 0.0, {other} != 0.0)"
_XOR = "({self} != 0.0) != ({other} != 0.0)"

_FUNCTIONS = ["sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "erfc", "floor"]
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

_TEMPLATES = {
    **{name: name + "({self})" for name in _FUNCTIONS},
    **{name: "{self} " + symbol + " {other}" for name, symbol in _COMPARISONS.items()},
    "mul": "{self} * {other}",
    "neg": "-{self}",
    "abs": "fabs({self})",
    "reciprocal": "1.0 / {self}",
    "rsqrt": "1.0 / sqrt({self})",
    "sign": _SIGN,
    "sgn": _SIGN,
    "ceil": "-floor(-{self})",
    "trunc": "truncate({self})",
    "remainder": "remainder({self}, {other})",
    "floor_divide": "floor_divide({self}, {other})",
    "fmod": "fmod({self}, {other})",
    "round": "nearest({self})",
    "copysign": "where({other} < 0.0, -fabs({self}), fabs({self}))",
    "atanh": "0.5 * (log1p({self}) - log1p(-{self}))",
    "logaddexp": "maximum({self}, {other}) + log1p(exp(-fabs({self} - {other})))",
    "threshold": "where({self} <= {threshold}, {value}, {self})",
    "log_sigmoid_backward": "{grad_output} / (1.0 + exp({self}))",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "lerp": "{self} + {weight} * ({end} - {self})",
    "hypot": "sqrt({self} * {self} + {other} * {other})",
    "exp2": "exp(0.6931471805599453 * {self})",
    "log2": "1.4426950408889634 * log({self})",
    "log10": "0.4342944819032518 * log({self})",
    "tan": "sin({self}) / cos({self})",
    "sinh": "0.5 * (expm1({self}) - expm1(-{self}))",
    "cosh": "0.5 * (exp({self}) + exp(-{self}))",
    "atan": "atan2({self}, 1.0)",
    "atan2": "atan2({self}, {other})",
    "asin": "atan2({self}, sqrt((1.0 - {self}) * (1.0 + {self})))",
    "acos": "atan2(sqrt((1.0 - {self}) * (1.0 + {self})), {self})",
    "special_erfcx": "erfcx({self})",
    "special_ndtr": _GAUSSIAN_CDF,
    "special_log_ndtr": "log_ndtr({self})",
    "where": "where({condition}, {self}, {other})",
    "masked_fill": "where({mask}, {value}, {self})",
    "heaviside": "where({self} == 0.0, {values}, {self} > 0.0)",
    "maximum": "maximum({self}, {other})",
    "minimum": "minimum({self}, {other})",
    "clamp_min": "maximum({self}, {min})",
    "clamp_max": "minimum({self}, {max})",
    "hardtanh": "minimum(maximum({self}, {min_val}), {max_val})",
    "isnan": "{self} != {self}",
    "logical_not": "{self} == 0.0",
    "logical_and": _AND,
    "logical_or": _OR,
    "logical_xor": _XOR,
    "relu": "maximum({self}, 0.0)",
    "leaky_relu": "where({self} > 0.0, {self}, {negative_slope} * {self})",
    "elu": "{scale} * where({self} > 0.0, {self}, {alpha} * expm1({input_scale} * {self}))",
    "sigmoid": _SIGMOID,
    "silu": "{self} * " + _SIGMOID,
    "softplus": (
        "where({beta} * {self} > {threshold}, {self}, log1p(exp({beta} * {self})) / {beta})"
    ),
    "log_sigmoid_forward": "minimum({self}, 0.0) - log1p(exp(-fabs({self})))",
    # The slopes of callable activations come from autograd.
    "tanh_backward": "{grad_output} * (1.0 - {output} * {output})",
    "sigmoid_backward": "{grad_output} * {output} * (1.0 - {output})",
    "threshold_backward": "where({self} <= {threshold}, 0.0, {grad_output})",
    "hardtanh_backward": "{grad_output} * ({self} > {min_val}) * ({self} < {max_val})",
    "leaky_relu_backward": "{grad_output} * where({self} > 0.0, 1.0, {negative_slope})",
    "silu_backward": "{grad_output} * (1.0 + {self} / (1.0 + exp({self}))) * " + _SIGMOID,
    "softplus_backward": (
        "{grad_output} / where({beta} * {self} > {threshold}, 1.0, 1.0 + exp(-{beta} * {self}))"
    ),
}
_ON_BOOLEANS = {
    "bitwise_not": "{self} == 0.0",
    "bitwise_and": _AND,
    "bitwise_or": _OR,
    "bitwise_xor": _XOR,
    "add": _OR,
}
_POWERS = {
    1: "{self}",
    2: "{self} * {self}",
    3: "{self} * {self} * {self}",
    4: "({self} * {self}) * ({self} * {self})",
    0.5: "sqrt({self})",
    -0.5: "1.0 / sqrt({self})",
    -1: "1.0 / {self}",
    -2: "1.0 / ({self} * {self})",
}


def template(name: str, given: dict[str, Any], gives_booleans: bool) -> str | None:
    """The expression for an operation with these arguments, if it is elementwise and known."""
    if gives_booleans and name in _ON_BOOLEANS:
        return _ON_BOOLEANS[name]
    other = "{other}" if given.get("alpha", 1) == 1 else "{alpha} * {other}"
    match name:
        case "add":
            return "{self} + " + other
        case "sub":
            return "{self} - " + other
        case "rsub":
            return "{other} - " + other.replace("other", "self")
        case "div":
            mode = given.get("rounding_mode")
            quotient = ("truncate" if mode == "trunc" else "") + "({self} / {other})"
            return _TEMPLATES["floor_divide"] if mode == "floor" else quotient
        case "round" if given.get("decimals"):
            return None
        case "nan_to_num" if given["posinf"] is None and given["neginf"] is None:
            finite = "minimum(maximum({self}, -1.7976931348623157e308), 1.7976931348623157e308)"
            stand_in = "0.0" if given["nan"] is None else "{nan}"
            return f"where({{self}} != {{self}}, {stand_in}, {finite})"
        case "pow":
            exponent, general = given["exponent"], "power({self}, {exponent})"
            return _POWERS.get(exponent, general) if isinstance(exponent, int | float) else general
        case "clamp":
            raised = "{self}" if given["min"] is None else "maximum({self}, {min})"
            return raised if given["max"] is None else f"minimum({raised}, {{max}})"
        case "gelu" if given["approximate"] == "none":
            return "{self} * " + _GAUSSIAN_CDF
        case "gelu_backward" if given["approximate"] == "none":
            density = "0.3989422804014327 * exp(-0.5 * {self} * {self})"
            return f"{{grad_output}} * ({_GAUSSIAN_CDF} + {{self}} * {density})"
        case "elu_backward":
            negative = "{alpha} * {input_scale} * exp({input_scale} * {self_or_result})"
            if given["is_result"]:
                negative = "{input_scale} * ({self_or_result} / {scale} + {alpha})"
            return f"{{grad_output}} * {{scale}} * where({{self_or_result}} > 0.0, 1.0, {negative})"
    return _TEMPLATES.get(name)
