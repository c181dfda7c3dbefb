"""The nine `real` architectures and a small transformer, whose outputs depend on every layer.

Weights are seeded, and each layer's are scaled so that its output has a standard deviation of
about 1. Expected values of the classifiers are computed in float64.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from kit import Array, Case, evaluate, make_model, make_rng, step
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper

# A larger weight is tiled from a pool of prime length when the model loads. Three classifiers
# would otherwise take a gigabyte.
_MAX_ELEMENTS, _POOL_SIZE = 5_000_000, 1_000_003
_STRIP_ELEMENTS = 1 << 20  # Bounds the patches that a convolution copies at a time.
_SETTINGS = {"precision": "float32"}


def cases() -> Iterator[Case]:
    for path in sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx")):
        yield _make_classifier_case(path.stem.removeprefix("light_"), onnx.load(path).graph)
    yield _make_transformer_case()


def _make_classifier_case(name: str, light: onnx.GraphProto) -> Case:
    """Return a case for the `light` graph of onnx's test data, with seeded weights."""
    random = make_rng(name)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in light.initializer}
    (image,) = (value for value in light.input if value.name not in stored)
    x = random.standard_normal(
        [dim.dim_value for dim in image.type.tensor_type.shape.dim], np.float32
    )
    # The light models store only the shape of each weight, and some reshape it before its use.
    shapes = {key: value.shape for key, value in stored.items() if value.dtype == np.float32}
    graph = helper.make_graph([], name, [image], light.output)
    values: dict[str, Any] = {image.name: x.astype(np.float64)}
    last_uses = {key: index for index, node in enumerate(light.node) for key in node.input}
    for index, node in enumerate(light.node):
        if node.op_type == "ConstantOfShape":
            shapes[node.output[0]] = tuple(stored[node.input[0]])
        elif node.input[0] in shapes:
            placeholders = stored | {node.input[0]: np.zeros(shapes[node.input[0]], np.int8)}
            shapes[node.output[0]] = step(node, placeholders, 9)[node.output[0]].shape
        else:
            _add_layer(graph, node, shapes, stored, values, random)
            for key in node.input:
                if last_uses[key] == index:
                    values.pop(key, None)
    y = values[light.output[0].name].astype(np.float32)
    return Case(name, make_model(graph, 9), [([x], [y])], _SETTINGS)


def _add_layer(
    graph: onnx.GraphProto,
    node: onnx.NodeProto,
    shapes: dict[str, tuple[int, ...]],
    stored: dict[str, Array],
    values: dict[str, Any],
    random: np.random.Generator,
) -> None:
    """Append `node` and its new weights to `graph`, and add its outputs to `values`.

    `shapes` has the shape of each weight to draw, and `stored` the light model's initializers.
    """
    pools: dict[str, Array] = {}
    for index, key in enumerate(node.input):
        if key in shapes:
            size = math.prod(shapes[key])
            samples = random.standard_normal(
                _POOL_SIZE if size > _MAX_ELEMENTS else size, np.float32
            )
            is_factor = (node.op_type, index) in (
                ("Mul", 1),
                ("BatchNormalization", 1),
                ("BatchNormalization", 4),
            )
            pools[key] = samples / 10 + 1 if is_factor else samples / 10
        elif key not in values:
            graph.initializer.append(numpy_helper.from_array(stored[key], key))
            values[key] = stored[key]

    if node.op_type in ("Conv", "Gemm"):
        # Two digits, so that neither float32 nor the processor's last bits affect the model.
        unscaled = _compute_linear_layer(
            node, values[node.input[0]].astype(np.float32), pools, shapes
        )
        pools[node.input[1]] /= np.float32(f"{unscaled.std(dtype=np.float64):.2g}")
        values[node.output[0]] = _compute_linear_layer(node, values[node.input[0]], pools, shapes)
    else:
        weights = {key: pool.reshape(shapes[key]).astype(np.float64) for key, pool in pools.items()}
        values |= step(node, values | weights, 9)
    for key, pool in pools.items():
        _store_weight(graph, key, pool, shapes[key])
    graph.node.append(node)


def _compute_linear_layer(
    node: onnx.NodeProto, x: Array, pools: dict[str, Array], shapes: dict[str, tuple[int, ...]]
) -> Array:
    """Return the output of the Conv or Gemm `node` for `x`, a batch of one, in the dtype of `x`.

    `pools` and `shapes` describe its weights. `step` would also bound the error, which takes
    several times the time and memory.
    """
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    pool, *biases = (pools[key].astype(x.dtype, copy=False) for key in node.input[1:])
    shape = shapes[node.input[1]]
    if node.op_type == "Conv":
        y = _convolve(x[0], pool.reshape(shape), **attributes)
    else:
        assert attributes == {"transB": 1}
        y = _multiply_tiled(x[0], pool, shape[0])
    for bias in biases:
        y += bias.reshape(-1, *[1] * (y.ndim - 1))
    return y[None]


def _convolve(
    image: Array,
    filters: Array,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    group: int = 1,
) -> Array:
    """Return the convolution of `image`, of shape [C, H, W], given Conv's weight and attributes."""
    padded = np.pad(image, [(0, 0), pads[::2], pads[1::2]]) if any(pads) else image
    windows = sliding_window_view(padded, tuple(kernel_shape), (1, 2))
    patches = windows[:, :: strides[0], :: strides[1]].transpose(0, 3, 4, 1, 2)
    matrices = filters.reshape(group, -1, filters[0].size)
    height, width = patches.shape[3:]
    y = np.empty((*matrices.shape[:2], height * width), image.dtype)
    row_count = math.ceil(height / math.ceil(patches.size / _STRIP_ELEMENTS))
    for row in range(0, height, row_count):
        columns = patches[..., row : row + row_count, :].reshape(group, filters[0].size, -1)
        block = y[..., row * width : (row + row_count) * width]
        np.matmul(matrices, columns, out=block)
    return y.reshape(-1, height, width)


def _multiply_tiled(vector: Array, pool: Array, row_count: int) -> Array:
    """Return the product with `vector` of a matrix of `row_count` rows that repeats `pool`."""
    cyclic_pool = np.concatenate([pool, pool[: vector.size]])
    starts = np.arange(row_count) * vector.size % pool.size
    return np.array([cyclic_pool[start : start + vector.size] @ vector for start in starts])


def _store_weight(graph: onnx.GraphProto, key: str, pool: Array, shape: tuple[int, ...]) -> None:
    """Add the weight `key` to `graph`: as an initializer, or as nodes that tile `pool`."""
    size = math.prod(shape)
    if pool.size == size:
        graph.initializer.append(numpy_helper.from_array(pool.reshape(shape), key))
        return
    parts = {
        "pool": pool,
        "times": np.array([math.ceil(size / pool.size)]),
        "shape": np.array(shape),
    }
    graph.initializer.extend(numpy_helper.from_array(v, f"{key}_{k}") for k, v in parts.items())
    graph.node.extend(
        [
            helper.make_node("Tile", [f"{key}_pool", f"{key}_times"], [f"{key}_tiled"]),
            helper.make_node("Slice", [f"{key}_tiled"], [f"{key}_flat"], starts=[0], ends=[size]),
            helper.make_node("Reshape", [f"{key}_flat", f"{key}_shape"], [key]),
        ]
    )


_BLOCK = """
    q# = MatMul(h#, wq#) qs# = Reshape(q#, heads) qt# = Transpose<perm = [0, 2, 1, 3]>(qs#)
    k# = MatMul(h#, wk#) ks# = Reshape(k#, heads) kt# = Transpose<perm = [0, 2, 3, 1]>(ks#)
    v# = MatMul(h#, wv#) vs# = Reshape(v#, heads) vt# = Transpose<perm = [0, 2, 1, 3]>(vs#)
    s# = MatMul(qt#, kt#) sc# = Div(s#, four) sm# = Add(sc#, bias) p# = Softmax<axis = -1>(sm#)
    a# = MatMul(p#, vt#) at# = Transpose<perm = [0, 2, 1, 3]>(a#) ar# = Reshape(at#, joined)
    o# = MatMul(ar#, wo#) r# = Add(o#, h#) n# = LayerNormalization(r#, ga#, ba#)
    f# = MatMul(n#, wf#) fb# = Add(f#, bf#) fd# = Div(fb#, root) fe# = Erf(fd#) f1# = Add(fe#, one)
    fm# = Mul(fb#, f1#) fg# = Mul(fm#, half) g# = MatMul(fg#, wg#) t# = Add(g#, n#)
    h@ = LayerNormalization(t#, gt#, bt#)
"""


def _make_transformer_case() -> Case:
    random, layer_count, width, length = make_rng("transformer"), 3, 64, 11
    blocks = " ".join(
        _BLOCK.replace("#", str(n)).replace("@", str(n + 1)) for n in range(layer_count)
    )
    graph = onnx.parser.parse_graph(f"""
        transformer (int64[batch, {length}] ids, float[batch, {length}] mask)
        => (float[batch, {length}, {width}] h{layer_count}) {{
            e = Gather(words, ids) h0 = Add(e, places)
            off = Sub(one, mask) low = Mul(off, floor) bias = Unsqueeze(low, middle) {blocks}
        }}""")
    shapes: dict[str, tuple[int, ...]] = {"words": (100, width), "places": (length, width)}
    for n in range(layer_count):
        shapes |= {f"{key}{n}": (width, width) for key in ("wq", "wk", "wv", "wo", "wf", "wg")}
        shapes |= {f"{key}{n}": (width,) for key in ("ga", "ba", "bf", "gt", "bt")}
    weights = {
        key: random.standard_normal(shape, np.float32) / (1 if key == "words" else 8)
        + (key[0] == "g")
        for key, shape in shapes.items()
    }
    numbers = {"one": 1, "half": 0.5, "root": math.sqrt(2), "four": 4, "floor": -10_000}
    sizes = {"heads": [0, 0, 4, 16], "joined": [0, 0, width], "middle": [1, 2]}
    constants = weights | {k: np.array(v, np.float32) for k, v in numbers.items()}
    integers = {key: np.array(value) for key, value in sizes.items()}
    graph.initializer.extend(
        numpy_helper.from_array(value, key) for key, value in (constants | integers).items()
    )
    model = make_model(graph, 17)
    data_sets = []
    for lengths in ([11, 6], [3, 11, 8]):
        mask = (np.arange(length) < np.array(lengths)[:, None]).astype(np.float32)
        inputs = [random.integers(0, 100, mask.shape), mask]
        data_sets.append((inputs, evaluate(model, inputs)))
    return Case("transformer", model, data_sets, _SETTINGS)
