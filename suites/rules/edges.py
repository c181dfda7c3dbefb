"""Edge cases of each operator family: dtypes, extreme values, unusual shapes, window geometry.

Omitted because ONNX does not specify them: overflow, division by zero, NaN in Min, Max and Sign,
and a window that starts beyond the input.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from kit import Array, Case, computed, get_element_type, make_rng, one_node
from onnx_matrix_worker.reference.conditions import UndefinedError
from onnx_matrix_worker.reference.windows import Window

# New enough for nearly every type, and old enough for releases of the last few years to load.
OPSET = 19
_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_DTYPES = [
    "float16",
    "float32",
    "float64",
    *(f"{s}int{b}" for s in ("", "u") for b in (8, 16, 32, 64)),
]
_WIDTHS = (3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 65)  # Around common SIMD vector widths.
_APPROXIMATE_TOLERANCES = {
    "float16": {"rtol": 4e-3, "atol": 1e-3},
    "float32": {"atol": 1e-5},
    "float64": {},
}
_ZERO_TOLERANCE = {"rtol": 0.0, "atol": 0.0}
Function = Callable[..., Any]

_EXACT_FUNCTIONS: dict[str, Function] = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Sign": np.sign,
    "Relu": lambda x: np.maximum(x, 0),
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "BitwiseNot": np.invert,
}
_SMOOTH_FUNCTIONS: dict[str, Function] = {
    "Exp": np.exp,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Tanh": np.tanh,
    "Atan": np.arctan,
    "Asinh": np.arcsinh,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(0, x),
    "IsNaN": np.isnan,
    "IsInf": np.isinf,
}
# Applied to Python numbers, which neither overflow nor round.
_BINARY_FUNCTIONS: dict[str, Function] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: (
        a / b if isinstance(a, float) else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    ),
    "Mod": lambda a, b: a % b,
    "Max": max,
    "Min": min,
    "Equal": lambda a, b: a == b,
    "Less": lambda a, b: a < b,
    "Greater": lambda a, b: a > b,
    "LessOrEqual": lambda a, b: a <= b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "BitwiseAnd": lambda a, b: a & b,
    "BitwiseOr": lambda a, b: a | b,
    "BitwiseXor": lambda a, b: a ^ b,
}
_BROADCASTS = [
    ((), ()),
    ((), (2, 3)),
    ((3, 1), (1, 4)),
    ((2, 1, 3), (4, 1)),
    ((0, 3), (3,)),
    ((1,), (2, 0)),
]


def cases() -> Iterator[Case]:
    for family in (
        _generate_unary_cases,
        _generate_binary_cases,
        _generate_reduction_cases,
        _generate_cast_cases,
        _generate_matmul_cases,
        _generate_movement_cases,
        _generate_window_cases,
        _generate_large_cases,
    ):
        yield from family()


def _make_case(name: str, op: str, inputs: list[Any], *outputs: Any, **keywords: Any) -> Case:
    """Return the one-node case `op`_`name` at OPSET. `keywords` go to `one_node`."""
    return one_node(f"{op}_{name}", op, OPSET, inputs, [np.asarray(y) for y in outputs], **keywords)


def _get_rounding_tolerance(dtype: str) -> dict[str, float]:
    """Return the tolerance for one rounding to `dtype`, or two by way of a wider type."""
    if "float" not in dtype:
        return _ZERO_TOLERANCE
    return {"rtol": 2 * float(np.finfo(dtype).eps), "atol": float(np.finfo(dtype).smallest_normal)}


def _get_dtypes(op: str) -> list[str]:
    """Return those of `_DTYPES` that the first type constraint of `op` allows."""
    type_strings = onnx.defs.get_schema(op, OPSET).type_constraints[0].allowed_type_strs
    names = {text.removeprefix("tensor(").removesuffix(")") for text in type_strings}
    return [
        name
        for name in _DTYPES
        if name in {_NUMPY_NAMES.get(type_name, type_name) for type_name in names}
    ]


def _make_boundary_values(dtype: str) -> Array:
    """Return values of `dtype` that a conversion through another type would change.

    The minimum integer is omitted, since it has no negation.
    """
    if "float" in dtype:
        info = np.finfo(dtype)
        magnitudes = [0, 0.5, 1, 1.5, 2.5, 7, 1 / info.eps + 1, info.max, np.inf]
        return np.array([*magnitudes, *(-magnitude for magnitude in magnitudes[1:])], dtype)
    max_value = int(np.iinfo(dtype).max)
    near_powers = [2**power + step for power in (7, 15, 24, 31, 32, 53) for step in (0, 1)]
    integers = [
        magnitude
        for magnitude in (0, 1, 2, 7, *near_powers, 3 * 2**30 + 5, max_value - 1, max_value)
        if magnitude <= max_value
    ]
    return np.array(
        [*integers, *(-magnitude for magnitude in integers[1:] if dtype[0] != "u")], dtype
    )


def _make_small_integers(name: str, shape: tuple[int, ...], dtype: str = "float32") -> Array:
    """Return small integers seeded by `name`, whose sums and products are exact in any order."""
    return np.asarray(
        make_rng(name).integers(1, 6, shape) * make_rng(f"{name}-").choice([-1, 1], shape),
        dtype,
    )


def _format_shapes(*shapes: tuple[int, ...]) -> str:
    """Return `shapes` as part of a case's name, such as "2x3_scalar"."""
    return "_".join("x".join(map(str, shape)) or "scalar" for shape in shapes)


def _generate_unary_cases() -> Iterator[Case]:
    for op, function in _EXACT_FUNCTIONS.items():
        for dtype in _get_dtypes(op):
            x = np.resize(_make_boundary_values(dtype), 67)
            yield _make_case(f"{dtype}_limits", op, [x], function(x), settings=_ZERO_TOLERANCE)
    for op, function in _SMOOTH_FUNCTIONS.items():
        for dtype in (name for name in _get_dtypes(op) if "float" in name):
            x = np.resize(
                np.array([0, 1e-3, 0.5, -1, 3, -10, 10, 100, -100, np.inf, -np.inf, np.nan], dtype),
                37,
            )
            y = function(x.astype(np.float64))
            y = y if y.dtype == bool else y.astype(dtype)
            yield _make_case(
                f"{dtype}_special", op, [x], y, settings=_APPROXIMATE_TOLERANCES[dtype]
            )
    for op in ("Abs", "Relu", "Tanh", "Sigmoid", "Exp"):
        for shape in [(), (0,), (2, 0, 3), *((width,) for width in _WIDTHS)]:
            x = _make_small_integers(op, shape)
            y = np.asarray((_EXACT_FUNCTIONS | _SMOOTH_FUNCTIONS)[op](x), np.float32)
            yield _make_case(
                _format_shapes(shape), op, [x], y, settings=_APPROXIMATE_TOLERANCES["float32"]
            )


def _generate_binary_cases() -> Iterator[Case]:
    for op, function in _BINARY_FUNCTIONS.items():
        is_comparison = isinstance(function(1, 1), bool)
        for dtype in _get_dtypes(op):
            is_float = "float" in dtype
            if not (is_float and op == "Mod"):
                values = [
                    *_make_boundary_values(dtype).tolist(),
                    *([math.nan] if is_float and op[0] != "M" else []),
                ]
                pairs = [(a, b) for a in values for b in values if b or op not in ("Div", "Mod")]
                if not is_float and not is_comparison:
                    info = np.iinfo(dtype)
                    pairs = [pair for pair in pairs if info.min <= function(*pair) <= info.max]
                a, b = (np.array(operands, dtype) for operands in zip(*pairs, strict=True))
                y = np.array([function(*pair) for pair in pairs], bool if is_comparison else dtype)
                settings = (
                    _ZERO_TOLERANCE if op in ("Max", "Min") else _get_rounding_tolerance(dtype)
                )
                yield _make_case(f"{dtype}_limits", op, [a, b], y, settings=settings)
        dtype = "int32" if op == "Mod" or "Bitwise" in op else "float32"
        shapes = [*_BROADCASTS, *(((2, width), (width,)) for width in _WIDTHS[2::3])]
        for left, right in shapes:
            a, b = (
                _make_small_integers(f"{op}a", left, dtype),
                _make_small_integers(f"{op}b", right, dtype),
            )
            y = np.asarray(np.frompyfunc(function, 2, 1)(a, b)).astype(
                bool if is_comparison else dtype
            )
            yield _make_case(_format_shapes(left, right), op, [a, b], y)
    for dtype in (name for name in _get_dtypes("Mod") if name[0] == "i"):
        a, b = np.meshgrid(_make_boundary_values(dtype), _make_boundary_values(dtype)[1:])
        # Before opset 28, ONNX defines fmod = 1 only for floats.
        yield one_node(f"Mod_{dtype}_fmod", "Mod", 28, [a, b], [np.fmod(a, b)], fmod=1)
    for dtype in _get_dtypes("Clip"):
        x = _make_boundary_values(dtype)
        low, high = np.sort(x)[[2, -2]]
        yield _make_case(
            f"{dtype}_limits",
            "Clip",
            [x, low, high],
            np.clip(x, low, high),
            settings=_ZERO_TOLERANCE,
        )
        y = np.where(x > 1, x, x[::-1])
        yield _make_case(
            f"{dtype}_limits", "Where", [x > 1, x, x[::-1]], y, settings=_ZERO_TOLERANCE
        )
        if "64" in dtype:
            # Bounds and values with equal upper halves, whose lower halves have the sign bit set.
            elements = [*x[np.isfinite(x)], *(2**31 + 2**power for power in range(31))]
            x = np.resize(np.array(elements, dtype), 131)
            for name, (low, high) in {"small": (1, 7), "straddling": (7, 3 * 2**30)}.items():
                bounds = [np.array(bound, dtype) for bound in (low, high)]
                yield _make_case(
                    f"{dtype}_{name}_bounds",
                    "Clip",
                    [x, *bounds],
                    np.clip(x, *bounds),
                    settings=_ZERO_TOLERANCE,
                )


def _generate_reduction_cases() -> Iterator[Case]:
    reducers: dict[str, Function] = {"ReduceMax": np.max, "ReduceMin": np.min, "ReduceSum": np.sum}
    last_axis = np.array([-1])
    for dtype in _get_dtypes("ArgMax"):
        finite = np.unique(_make_boundary_values(dtype)[np.isfinite(_make_boundary_values(dtype))])
        # Each row holds adjacent values, which only an exact comparison distinguishes.
        rows = np.tile(np.stack([finite[:-1], finite[1:]], 1), 9)
        rows[1::2] = rows[1::2, ::-1].copy()
        for op, indices in {"ArgMax": rows.argmax(1), "ArgMin": rows.argmin(1)}.items():
            yield _make_case(f"{dtype}_limits", op, [rows], indices, axis=1, keepdims=0)
        for op in ("ReduceMax", "ReduceMin"):
            if dtype in _get_dtypes(op):
                y = reducers[op](rows, -1, keepdims=True)
                yield _make_case(
                    f"{dtype}_limits",
                    op,
                    [rows, last_axis],
                    y,
                    constants=1,
                    settings=_ZERO_TOLERANCE,
                )
        x = make_rng(dtype).permutation(finite)
        top_indices = np.argsort(x)[::-1][:5]
        yield _make_case(
            f"{dtype}_limits",
            "TopK",
            [x, np.array([5])],
            x[top_indices],
            top_indices,
            constants=1,
            settings=_ZERO_TOLERANCE,
        )
        if dtype in _get_dtypes("ReduceSum") and "int" in dtype:
            x = np.array([np.iinfo(dtype).max // 2, 1, 2, 4], dtype)
            yield _make_case(f"{dtype}_limits", "ReduceSum", [x], x.sum(keepdims=True, dtype=dtype))
            yield _make_case(
                f"{dtype}_limits", "CumSum", [x, np.int64(0)], x.cumsum(dtype=dtype), constants=1
            )
    for op, function in (reducers | {"ReduceMean": np.mean}).items():
        for shape, axis in itertools.product([(1, 1), (0, 4), (3, 7), (9, 17), (2, 33, 3)], (0, 1)):
            if shape[axis] or op == "ReduceSum":
                x = _make_small_integers(op, shape)
                inputs, y = [x, np.array([axis])], function(x, axis, keepdims=True)
                yield _make_case(f"{_format_shapes(shape)}_axis{axis}", op, inputs, y, constants=1)


def _generate_cast_cases() -> Iterator[Case]:
    for source, target in itertools.product(_DTYPES, [*_DTYPES, "bool"]):
        x = _make_boundary_values(source)
        if "float" in source and "int" in target:
            truncated, info = np.trunc(x.astype(np.float64)), np.iinfo(target)
            x = x[(truncated == x) & (truncated >= info.min) & (truncated < float(info.max))]
        if source != target:
            yield _make_case(
                f"{source}_to_{target}",
                "Cast",
                [x],
                x.astype(target),
                to=get_element_type(target),
                settings=_get_rounding_tolerance(target),
            )


def _generate_matmul_cases() -> Iterator[Case]:
    left_shapes = [(5,), (1, 5), (3, 5), (0, 5), (2, 3, 5), (2, 0, 5), (0, 3, 5)]
    right_shapes = [(5,), (5, 1), (5, 17), (5, 0), (1, 5, 2)]
    pairs = [
        *itertools.product(left_shapes, right_shapes),
        ((2, 0), (0, 3)),
        ((0,), (0,)),
        ((9, 65), (65, 33)),
    ]
    for left, right in pairs:
        a, b = _make_small_integers("a", left), _make_small_integers("b", right)
        yield _make_case(_format_shapes(left, right), "MatMul", [a, b], a @ b)
    for dtype in _get_dtypes("MatMul"):
        a, b = (abs(_make_small_integers(name, (3, 3), dtype)) for name in "ab")
        if "int" in dtype:
            a[0, 0] = np.iinfo(dtype).max // 8
        yield _make_case(f"{dtype}_limits", "MatMul", [a, b], a @ b)
    for bias, transpose_b in itertools.product([(), (1,), (4,), (3, 1), (3, 4)], (0, 1)):
        a, b, c = (
            _make_small_integers("a", (3, 5)),
            _make_small_integers("b", (5, 4)),
            _make_small_integers("c", bias),
        )
        inputs = [a, b.T.copy() if transpose_b else b, c]
        yield _make_case(
            f"{_format_shapes(bias)}_{transpose_b}",
            "Gemm",
            inputs,
            2 * a @ b - c,
            alpha=2.0,
            beta=-1.0,
            transB=transpose_b,
        )


def _generate_movement_cases() -> Iterator[Case]:
    x = _make_small_integers("pad", (2, 3, 4))
    for low, high in itertools.product((-4, -1, 0, 4), repeat=2):
        if 4 + low + high >= 0:
            pads, name = np.array([0, 0, low, 0, 0, high]), f"{low}_{high}".replace("-", "m")
            fill = np.float32(9)
            yield _make_case(
                name, "Pad", [x, pads, fill], computed("Pad", OPSET, [x, pads, fill]), constants=2
            )
    for start, stop, stride in itertools.product((0, 3, -1, 99), (0, -99, 2**63 - 1), (1, 2, -1)):
        if not (stride < 0 and stop > 99):
            bounds = [np.array([value]) for value in (start, stop, 2, stride)]
            name = f"{start}_{min(stop, 999)}_{stride}".replace("-", "m")
            yield _make_case(name, "Slice", [x, *bounds], x[..., start:stop:stride], constants=4)
    for shape in [(0, 3), (2, 0), (1, 1), (5, 17)]:
        x, name = _make_small_integers("move", shape), _format_shapes(shape)
        yield _make_case(name, "Transpose", [x], x.T)
        yield _make_case(name, "Concat", [x, x[:0], x], np.concatenate([x, x]), axis=0)
        yield _make_case(name, "Tile", [x, np.array([2, 3])], np.tile(x, (2, 3)), constants=1)
        yield _make_case(name, "Expand", [x, np.array([2, 1, 1])], np.stack([x, x]), constants=1)
        indices = np.array([-1, 0] if shape[1] else [], np.int64)
        yield _make_case(name, "Gather", [x, indices], x[:, indices], axis=1)


def _generate_window_cases() -> Iterator[Case]:
    x, w = _make_small_integers("image", (1, 2, 7, 8)), _make_small_integers("filter", (2, 2, 3, 2))
    paddings: dict[str, dict[str, Any]] = {
        "none": {},
        "even": {"pads": [1, 1, 1, 1]},
        "odd": {"pads": [0, 1, 1, 0]},
        **{side: {"auto_pad": f"SAME_{side.upper()}".encode()} for side in ("upper", "lower")},
    }
    for (padding, pads), stride, dilation, ceil in itertools.product(
        paddings.items(), (1, 2, 3), (1, 2), (0, 1)
    ):
        attributes = {**pads, "strides": [stride] * 2, "dilations": [dilation] * 2}
        name = f"pad_{padding}_stride{stride}_dilation{dilation}{'_ceil' * ceil}"
        if not ceil:
            yield _make_case(
                name,
                "Conv",
                [x, w],
                computed("Conv", OPSET, [x, w], **attributes),
                constants=1,
                kernel_shape=[3, 2],
                **attributes,
            )
        if not ceil and "pads" in pads:
            transpose_attributes = attributes | {"output_padding": [stride - 1, 0]}
            y = computed("ConvTranspose", OPSET, [x, w], **transpose_attributes)
            yield _make_case(
                name,
                "ConvTranspose",
                [x, w],
                y,
                constants=1,
                kernel_shape=[3, 2],
                **transpose_attributes,
            )
        attributes |= {"kernel_shape": [3, 3], "ceil_mode": ceil}
        if ceil and (
            "auto_pad" in pads or stride == 1 or _is_window_undefined(x.shape[2:], attributes)
        ):
            continue
        pools: list[tuple[str, dict[str, int]]] = [
            *((op, {}) for op in ("MaxPool", "LpPool", "AveragePool")),
            ("AveragePool", {"count_include_pad": 1}),
        ]
        for op, extra in pools:
            y = computed(op, OPSET, [x], **attributes, **extra)
            yield _make_case(
                name + "_counted" * len(extra),
                op,
                [x],
                y,
                settings=_APPROXIMATE_TOLERANCES["float32"],
                **attributes,
                **extra,
            )
            if op == "AveragePool" and dilation == 1:
                # The version before dilations, which runtimes compute with another kernel.
                older_attributes = {
                    key: value for key, value in (attributes | extra).items() if key != "dilations"
                }
                label = f"{op}_11_{name}{'_counted' * len(extra)}"
                yield one_node(
                    label,
                    op,
                    18,
                    [x],
                    [y],
                    settings=_APPROXIMATE_TOLERANCES["float32"],
                    **older_attributes,
                )


def _is_window_undefined(sizes: tuple[int, ...], attributes: dict[str, Any]) -> bool:
    """Return whether ONNX leaves a pool unspecified, as when a window starts beyond the input."""
    try:
        Window(sizes, attributes["kernel_shape"], **attributes)
    except UndefinedError:
        return True
    return False


def _generate_large_cases() -> Iterator[Case]:
    """Yield cases large enough for parallel kernels, run many times since a race may be rare."""
    x, first_axis = _make_small_integers("large", (384, 384)), np.array([0])
    indices, ones = np.zeros((100_000, 1), np.int64), np.ones((100_000, 16), np.float32)
    rows: list[tuple[str, list[Any], dict[str, Any]]] = [
        ("MatMul", [x, x[:, :96].copy()], {}),
        ("Transpose", [x], {}),
        ("ReduceSum", [x, first_axis], {}),
        ("ReduceMax", [x, first_axis], {}),
        ("CumSum", [x, first_axis[0]], {}),
        ("Gather", [x, np.arange(383, -1, -1)], {}),
        ("ScatterND", [x[:2, :16].copy(), indices, ones], {"reduction": "add"}),
        ("ScatterElements", [x[:2, :1].copy(), indices, ones[:, :1].copy()], {"reduction": "add"}),
    ]
    for op, inputs, attributes in rows:
        y = computed(op, OPSET, inputs, **attributes)
        settings = {**_ZERO_TOLERANCE, "runs": 200 if attributes else 10}
        yield _make_case(
            "large", op, inputs, y, constants=2 * bool(attributes), settings=settings, **attributes
        )
