"""Tiny decoders with random weights, in the forms that exporters write."""

import json
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import numpy_helper

from onnx_matrix.cases.case import Case, FileSource, ModelOptions
from onnx_matrix.cases.loading import open_case

VOCABULARY_SIZE, WIDTH = 96, 16
REJECTS_EMPTY_CACHE = {
    "Add(x, y)": "Add(y, old)",
    "hidden =": "old = Gather<axis = 2>(past_key, zero) hidden =",
}
_PAST_DIMS, _TOTAL_DIMS = "[batch, 1, past, 16]", "[batch, 1, total, 16]"
# Attention over the cache and the new tokens. It gives `hidden`, and the two outputs of the cache.
_SELF_ATTENTION = """
    zero = Constant<value = int64 {0}>() one = Constant<value = int64 {1}>()
    axis = Constant<value = int64[1] {1}>() axes = Constant<value = int64[2] {1, 2}>()
    lowest = Constant<value = float {-3.4e38}>()
    words = Gather(table, input_ids) offsets = Gather(wpe, position_ids) x = Add(words, offsets)
    heads = Unsqueeze(x, axis) q = MatMul(heads, wq) k = MatMul(heads, wk) v = MatMul(heads, wv)
    present_key = Concat<axis = 2>(past_key, k) present_value = Concat<axis = 2>(past_value, v)
    kt = Transpose<perm = [0, 1, 3, 2]>(present_key) scores = MatMul(q, kt)
    past_shape = Shape<start = 2, end = 3>(past_key) total_shape = Shape<start = 3>(kt)
    start = Squeeze(past_shape) end = Squeeze(total_shape)
    rows = Range(start, end, one) columns = Range(zero, end, one) row = Unsqueeze(rows, axis)
    causal = LessOrEqual(columns, row) valid = Cast<to = 9>(attention_mask)
    keys = Unsqueeze(valid, axes) visible = And(causal, keys)
    masked = Where(visible, scores, lowest)
    weights = Softmax(masked) mixed = MatMul(weights, present_value) y = Squeeze(mixed, axis)
    hidden = Add(x, y)
"""
_CROSS_ATTENTION = """
    query = Unsqueeze(hidden, axis) sk = Transpose<perm = [0, 1, 3, 2]>(%s) s = MatMul(query, sk)
    p = Softmax(s) c = MatMul(p, %s) context = Squeeze(c, axis) both = Add(hidden, context)
    %s = MatMul(both, head)
"""
_TOKEN_INPUTS = """int64[batch, new] input_ids, int64[batch, total] attention_mask,
    int64[batch, new] position_ids"""
_CACHE_OUTPUTS = f"float{_TOTAL_DIMS} present_key, float{_TOTAL_DIMS} present_value"
_CACHE_INPUTS = f"float{_PAST_DIMS} past_key, float{_PAST_DIMS} past_value"


def build_model(graph, **shapes):
    """Return `graph`, in ONNX's text syntax, with a random weight for each of `shapes`."""
    header = '<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>'
    model, random = onnx.parser.parse_model(f"{header} g {graph}"), np.random.default_rng(0)
    for name, shape in shapes.items():
        scale = 1 if name in ("table", "wpe") else shape[0] ** -0.5
        weight = scale * random.standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    return model


def _list_weight_shapes(position_count):
    square = (WIDTH, WIDTH)
    tables = {"table": (VOCABULARY_SIZE, WIDTH), "wpe": (position_count, WIDTH)}
    return tables | {"wq": square, "wk": square, "wv": square, "head": (WIDTH, VOCABULARY_SIZE)}


def make_plain_decoder(position_count=200, replacements=()):
    """Return a decoder of standard operators, like optimum's, after textual `replacements`."""
    graph = f"""({_TOKEN_INPUTS}, {_CACHE_INPUTS})
        => (float[batch, new, {VOCABULARY_SIZE}] logits, {_CACHE_OUTPUTS})
        {{ {_SELF_ATTENTION} logits = MatMul(hidden, head) }}"""
    for old, new in dict(replacements).items():
        graph = graph.replace(old, new)
    return build_model(graph, **_list_weight_shapes(position_count))


def make_fused_decoder():
    """Return a decoder with GroupQueryAttention and a symbolic head size, like genai's."""
    past, total = "[batch, 1, past, kv_cache_dim]", "[batch, 1, total, kv_cache_dim]"
    model = build_model(
        f"""(int64[batch, new] input_ids, int64[batch, total] attention_mask,
            float{past} past_key, float{past} past_value)
        => (float[batch, new, {VOCABULARY_SIZE}] logits,
            float{total} present_key, float{total} present_value)
        <int64[1] axis = {{1}}, int64 one = {{1}}> {{
            x = Gather(table, input_ids) qkv = MatMul(x, wqkv)
            counts = ReduceSum<keepdims = 0>(attention_mask, axis) last = Sub(counts, one)
            shape = Shape(attention_mask) length = Gather(shape, one)
            lasts = Cast<to = 6>(last) total = Cast<to = 6>(length)
            y, present_key, present_value = com.microsoft.GroupQueryAttention
                <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
                (qkv, "", "", past_key, past_value, lasts, total, cos, sin)
            logits = MatMul(y, head) }}""",
        table=(VOCABULARY_SIZE, WIDTH),
        wqkv=(WIDTH, 4 * WIDTH),
        head=(2 * WIDTH, VOCABULARY_SIZE),
    )
    angles = np.outer(np.arange(256), 0.5 ** np.arange(WIDTH // 2)).astype(np.float32)
    model.graph.initializer.extend(
        numpy_helper.from_array(function(angles), function.__name__)
        for function in (np.cos, np.sin)
    )
    return model


def make_merged_decoder():
    """Return a decoder with cross-attention and `use_cache_branch`, like optimum's for Whisper."""
    source = "[batch, 1, source, 16]"
    return build_model(
        f"""({_TOKEN_INPUTS}, float[batch, source, 16] encoder_hidden_states, {_CACHE_INPUTS},
            float{source} past_encoder_key, float{source} past_encoder_value,
            bool[1] use_cache_branch)
        => (float[batch, new, {VOCABULARY_SIZE}] logits, {_CACHE_OUTPUTS},
            float{source} present_encoder_key, float{source} present_encoder_value) {{
            {_SELF_ATTENTION}
            logits, present_encoder_key, present_encoder_value = If(use_cache_branch) <
                then_branch = cached () => (a, a_key, a_value) {{
                    {_CROSS_ATTENTION % ("past_encoder_key", "past_encoder_value", "a")}
                    dims = Constant<value = int64[4] {{0, 1, 1, 16}}>()
                    a_key = ConstantOfShape(dims) a_value = ConstantOfShape(dims) }},
                else_branch = first () => (b, b_key, b_value) {{
                    states = Unsqueeze(encoder_hidden_states, axis)
                    b_key = MatMul(states, wq) b_value = MatMul(states, wk)
                    {_CROSS_ATTENTION % ("b_key", "b_value", "b")} }}> }}""",
        **_list_weight_shapes(200),
    )


def make_encoder(length=11):
    """Return an encoder of `length` frames, whose output lies between -1 and 1."""
    graph = f"""(float[batch, {length}, 4] features) => (float[batch, {length}, 16] hidden)
        {{ x = MatMul(features, w) hidden = Tanh(x) }}"""
    return build_model(graph, w=(4, WIDTH))


def make_recurrent_model():
    """Return a model with a state, named as in silero-vad."""
    graph = """(float[n, 8] x, float[n, 8] state) => (float[n, 8] y, float[n, 8] stateN)
        { a = MatMul(state, w) b = Add(a, x) stateN = Tanh(b) y = MatMul(stateN, w) }"""
    return build_model(graph, w=(8, 8))


def write_decoders(project, *names):
    """Write the models `names` to directories of those names under `tree/`."""
    files = {
        "plain/model.onnx": make_plain_decoder,
        "fused/model.onnx": make_fused_decoder,
        "merged/decoder_model_merged.onnx": make_merged_decoder,
        "merged/encoder_model.onnx": make_encoder,
        "recurrent/model.onnx": make_recurrent_model,
    }
    for path, make_model in files.items():
        if path.partition("/")[0] in names:
            project.write(f"tree/{path}", make_model().SerializeToString())


def write_json(project, path, **table):
    project.write(path, json.dumps(table))


@contextmanager
def open_model(project, name="plain/model.onnx", **options):
    source = FileSource(bytes(project.directory / "tree" / name), options=ModelOptions(**options))
    with open_case(Case(id=name, suite="models", source=source)) as opened:
        yield opened


def write_plain_decoder(project, *arguments, **options):
    model = make_plain_decoder(*arguments, **options)
    project.write("tree/plain/model.onnx", model.SerializeToString())
