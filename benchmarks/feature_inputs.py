"""Writes the project, the suite and the models on which `features` times its commands."""

from importlib import resources
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

BACKEND, SUITE = "faulty", "synthetic"
_WIDTH, _VOCABULARY_SIZE = 32, 128
_ADAPTER = '''\
"""ONNX Runtime, except that it refuses Ceil, and zeroes the last column of Tanh."""

import numpy as np
from ort_backend import OrtBackend

set_threads = OrtBackend.set_threads


def prepare(model, device, **options):
    op = model.graph.node[0].op_type
    if op == "Ceil":
        raise NotImplementedError("no kernel for Ceil")
    prepared = OrtBackend.prepare(model, device, **options)
    run = prepared.run
    if op == "Tanh":
        prepared.run = lambda inputs: [np.pad(y[:, :-1], [(0, 0), (0, 1)]) for y in run(inputs)]
    return prepared
'''
_RULES = '''\
"""One node in each case. On the backend, a fifth of them are wrong, and a fifth are refused."""

import kit
import numpy as np

FUNCTIONS = dict(Abs=np.abs, Ceil=np.ceil, Neg=np.negative, Sign=np.sign, Tanh=np.tanh)


def cases():
    for index in range({case_count}):
        op = list(FUNCTIONS)[index % len(FUNCTIONS)]
        x = np.random.default_rng(index).standard_normal((16, 16 + index % 32), np.float32)
        yield kit.one_node(f"{{op}}_{{index}}", op, 13, [x], [FUNCTIONS[op](x)])
'''
_PYPROJECT = f"""\
[tool.onnx-matrix.backends.{BACKEND}]
extends = "ort-cpu"
adapter = "faulty.py"
"""
_MARKED_TEST = """\
import pytest


@pytest.mark.onnx_matrix({arguments})
def test_case(onnx_case):
    onnx_case.check()
"""
_CAUSAL_MASK = """
    words = Gather(table, input_ids) offsets = Gather(positions, position_ids)
    x = Add(words, offsets) h0 = Unsqueeze(x, axis)
    total_shape = Shape<start = 1>(attention_mask) total = Squeeze(total_shape)
    past_shape = Shape<start = 2, end = 3>(past_key_0) past = Squeeze(past_shape)
    rows = Range(past, total, one) row = Unsqueeze(rows, axis) columns = Range(zero, total, one)
    causal = LessOrEqual(columns, row) valid = Cast<to = 9>(attention_mask)
    keys = Unsqueeze(valid, axes) visible = And(causal, keys)
"""
_ATTENTION_LAYER = """
    q{0} = MatMul(h{0}, wq{0}) k{0} = MatMul(h{0}, wk{0}) v{0} = MatMul(h{0}, wv{0})
    present_key_{0} = Concat<axis = 2>(past_key_{0}, k{0})
    present_value_{0} = Concat<axis = 2>(past_value_{0}, v{0})
    t{0} = Transpose<perm = [0, 1, 3, 2]>(present_key_{0}) s{0} = MatMul(q{0}, t{0})
    m{0} = Where(visible, s{0}, lowest) p{0} = Softmax(m{0})
    a{0} = MatMul(p{0}, present_value_{0}) h{1} = Add(h{0}, a{0})
"""


def write_project(directory: Path, case_count: int) -> None:
    """Create a project in `directory` with BACKEND, and `case_count` cases in SUITE."""
    (directory / "suites" / "rules").mkdir(parents=True)
    files = {
        "pyproject.toml": _PYPROJECT,
        "noxfile.py": resources.files("onnx_matrix").joinpath("starter/noxfile.py.in").read_text(),
        "faulty.py": _ADAPTER,
        f"suites/rules/{SUITE}.py": _RULES.format(case_count=case_count),
    }
    for name, text in files.items():
        (directory / name).write_text(text)


def write_marked_test(path: Path, arguments: str) -> Path:
    """Write and return the test file `path`, whose marker has `arguments`."""
    path.write_text(_MARKED_TEST.format(arguments=arguments))
    return path


def write_encoders(directory: Path, model_count: int) -> None:
    """Write `model_count` models with a dynamic batch and length, and no data, to `directory`."""
    graph = f"""(float[batch, length, {_WIDTH}] x) => (float[batch, length, {_WIDTH}] y) {{
        q = MatMul(x, wq) k = Transpose<perm = [0, 2, 1]>(x) s = MatMul(q, k) p = Softmax(s)
        a = MatMul(p, x) y = MatMul(a, wo) }}"""
    for index in range(model_count):
        shapes = dict.fromkeys(("wq", "wo"), (_WIDTH, _WIDTH))
        _write_model(directory / f"encoder{index}.onnx", graph, shapes)


def write_decoder(directory: Path, layer_count: int) -> None:
    """Write a decoder with `layer_count` layers of attention over a cache to `directory`."""
    names = [f"{kind}_{index}" for index in range(layer_count) for kind in ("key", "value")]
    pasts = ", ".join(f"float[batch, 1, past, {_WIDTH}] past_{name}" for name in names)
    presents = ", ".join(f"float[batch, 1, total, {_WIDTH}] present_{name}" for name in names)
    layers = "".join(_ATTENTION_LAYER.format(index, index + 1) for index in range(layer_count))
    graph = f"""(int64[batch, new] input_ids, int64[batch, total] attention_mask,
        int64[batch, new] position_ids, {pasts})
        => (float[batch, new, {_VOCABULARY_SIZE}] logits, {presents})
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] axis = {{1}}, int64[2] axes = {{1, 2}},
        float lowest = {{-3.4e38}}> {{ {_CAUSAL_MASK} {layers}
        hidden = Squeeze(h{layer_count}, axis) logits = MatMul(hidden, head) }}"""
    shapes = {
        "table": (_VOCABULARY_SIZE, _WIDTH),
        "positions": (256, _WIDTH),
        "head": (_WIDTH, _VOCABULARY_SIZE),
    } | {f"w{kind}{index}": (_WIDTH, _WIDTH) for index in range(layer_count) for kind in "qkv"}
    _write_model(directory / "decoder.onnx", graph, shapes)


def _write_model(path: Path, graph: str, weight_shapes: dict[str, tuple[int, int]]) -> None:
    """Write `graph` to `path`. Its weights are unseeded, so that no exact answer is cached."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {graph}')
    for name, shape in weight_shapes.items():
        weights = np.random.default_rng().standard_normal(shape, np.float32) / (2 * _WIDTH**0.5)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
