"""Small models and their data, in the layouts that users' directories have."""

import numpy as np
import onnx
from onnx import numpy_helper

from onnx_matrix.cases.models.inputs import InputGenerator

SUB_GRAPH = "(float[n, 2] a, float[n, 2] b) => (float[n, 2] y) { d = Sub(a, b) y = Neg(d) }"
A, B = np.float32([[1, 2]]), np.float32([[10, 40]])  # The inputs a and b of SUB_GRAPH.
MINILM_URL = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
EMBEDDING_GRAPH = """
    (int64[batch, length] ids, int64[batch, length] kinds, int64[batch, length] attention_mask)
    => (float[batch, length, 1] y) <float[5, 1] words = {1, 2, 3, 4, 5}, float[2, 1] types = {1, 2}>
    { narrow = Cast<to = 6>(kinds) a = Gather(words, ids) b = Gather(types, narrow) y = Add(a, b) }
"""
TANH_GRAPH = "(float[n, 16] x) => (float[n, 16] y) { t = Tanh(x) y = Neg(t) }"


def make_model(graph=SUB_GRAPH, opset=17):
    """Return a model of `graph`, which is in ONNX's text syntax."""
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> g {graph}')


def make_weighted_model(graph, **weight_shapes):
    """Return a model of `graph`, which may use ML and contrib operators, with random weights."""
    model, random = make_model(graph, 20), np.random.default_rng(0)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    model.opset_import.add(domain="com.microsoft", version=1)
    for name, shape in weight_shapes.items():
        weight = random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    return model


def make_encoder(position_count=128, width=8):
    """Return one layer of attention over 1,000 words, with a table of `position_count` rows."""
    graph = """(int64[batch, seq] input_ids) => (float[batch, seq, width] y)
        <int64[1] zero = {0}> {
        length = Shape<start = 1>(input_ids) p = Slice(positions, zero, length)
        e = Gather(words, input_ids) h = Add(e, p) q = MatMul(h, w)
        k = Transpose<perm = [0, 2, 1]>(h) s = MatMul(q, k) a = Softmax(s) y = MatMul(a, h) }"""
    shapes = {"words": (1000, width), "positions": (position_count, width), "w": (width, width)}
    return make_weighted_model(graph, **shapes)


def generate_inputs(model, shapes=None, ranges=None):
    """Return the inputs that are generated first for `model`, as an `InputCandidate`."""
    return next(InputGenerator(model, shapes or {}, ranges or {}).iterate_candidates())


def serialize_tensor(array, name=""):
    """Return `array` as a serialized TensorProto."""
    return numpy_helper.from_array(np.asarray(array), name).SerializeToString()


def make_case_files(prefix="", data_directory="test_data_set_0/", model_name="model.onnx", y=B - A):
    """Return the bytes, by path, of a case of SUB_GRAPH whose expected output is `y`."""
    return {
        f"{prefix}{model_name}": make_model().SerializeToString(),
        f"{prefix}{data_directory}input_0.pb": serialize_tensor(A),
        f"{prefix}{data_directory}input_1.pb": serialize_tensor(B),
        f"{prefix}{data_directory}output_0.pb": serialize_tensor(y),
    }


def write_files(project, files):
    """Write `files`, a map from relative paths to contents, into `project`."""
    for name, content in files.items():
        project.write(name, content)


def write_model_case(project, name, graph=SUB_GRAPH):
    """Write `graph` to `name`.onnx without data, and return the options that select it."""
    project.write(f"{name}.onnx", make_model(graph).SerializeToString())
    return ["--cases", f"{name}.onnx"]


def write_models_without_data(project):
    """Write three models without data to no_data/. `fixed_size` runs only if n is 10."""
    random = "(float[n, 2] x) => (float[n, 2] y) { r = RandomNormalLike(x) y = Add(x, r) }"
    fixed_size = "(float[n] x) => (float[2, 5] y) <int64[2] s = {2, 5}> { y = Reshape(x, s) }"
    for name, graph in (("text", EMBEDDING_GRAPH), ("random", random), ("fixed_size", fixed_size)):
        write_model_case(project, f"no_data/{name}", graph)


def read_files(directory):
    """Return the bytes of each file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_network(project, name, dtype=np.float32, scale_factor=1.0, activation="Tanh"):
    """Write a two-layer network to the file `name`.

    `scale_factor` multiplies the constant between the layers, to inject an error into tensor c.
    """
    type_name = {np.float32: "float", np.float16: "float16"}[dtype]
    net = make_model(
        f"({type_name}[32, 16] x) => ({type_name}[32, 16] logits)"
        f"{{ a = MatMul(x, w) b = {activation}(a) c = Mul(b, s) logits = MatMul(c, w) }}"
    )
    weights = {
        "w": np.random.default_rng(0).standard_normal((16, 16)) / 4,
        "s": np.array(0.7 * scale_factor),
    }
    net.graph.initializer.extend(
        onnx.numpy_helper.from_array(x.astype(dtype), key) for key, x in weights.items()
    )
    project.write(name, net.SerializeToString())


def write_tanh_models(project, row_count=2):
    """Write three cases of one model to models/, with `row_count` rows of input.

    `stored` has inputs and outputs, `inputs` has only inputs, and `generated` has no data.
    """
    x = np.random.default_rng(0).standard_normal((row_count, 16), np.float32)
    for name in ("stored", "inputs", "generated"):
        project.write(f"models/{name}/model.onnx", make_model(TANH_GRAPH).SerializeToString())
    for name in ("stored", "inputs"):
        project.write(f"models/{name}/input_0.pb", serialize_tensor(x))
    project.write("models/stored/output_0.pb", serialize_tensor(-np.tanh(x)))
