"""What a graph requires of the values of its inputs."""

import numpy as np
import onnx
import pytest
from sample_models import generate_inputs, make_encoder, make_weighted_model

from onnx_matrix.cases.models.graph_index import GraphIndex
from onnx_matrix.cases.models.value_domains import find_max_length

LOOKUPS = {
    "plain": ("y = Gather(table, ids)", 0, 299),
    "block quantized": ("y = com.microsoft.GatherBlockQuantized(table, ids, table)", 0, 299),
    "tied weights": (
        """s = Constant<value_ints = [-1, 8]>() t = Reshape(table, s)
        y = com.microsoft.GatherBlockQuantized<gather_axis = 0>(t, ids, t)""",
        0,
        149,
    ),
    "dequantized": ("t = DequantizeLinear(table, scale) y = Gather(t, ids)", 0, 299),
    "scaled": ("c = Cast<to = 1>(table) t = Mul(c, scale) y = Gather(t, ids)", 0, 299),
    "transposed": ("t = Transpose(table) y = Gather<axis = 1>(t, ids)", 0, 299),
    "extended": ("t = Concat<axis = 0>(table, table) y = Gather(t, ids)", 0, 599),
    "unsorted": ("y = Gather(table, f) f = Flatten(c) c = Cast<to = 6>(ids)", 0, 299),
    "offset": ("k = Constant<value_int = 2>() i = Add(ids, k) y = Gather(table, i)", 0, 297),
    "one-based": ("k = Constant<value_int = 1>() i = Sub(ids, k) y = Gather(table, i)", 1, 300),
    "fused": ('y = com.microsoft.EmbedLayerNormalization(ids, "", table, table)', 0, 299),
    "in a branch": (
        """y = If(scale) <then_branch = t () => (float a) { a = Gather(table, ids) },
        else_branch = e () => (float b) { b = Identity(scale) }>""",
        0,
        299,
    ),
}


@pytest.mark.parametrize(("nodes", "low", "high"), LOOKUPS.values(), ids=LOOKUPS)
def test_ids_cover_the_whole_table(nodes, low, high):
    model = make_weighted_model(
        f"(int64[b, s] ids) => (float y) {{ {nodes} }}", table=(300, 4), scale=(1,)
    )
    ids = np.concatenate([ids.ravel() for (ids,) in generate_inputs(model).input_sets[:3]])
    assert (ids.min(), ids.max()) == (low, high) and len(set(ids)) > 60


def test_ids_cover_a_table_in_a_local_function():
    model = make_weighted_model("(int64[b] i) => (float y) { y = local.Embed(w, i) }", w=(70, 2))
    model.opset_import.add(domain="local", version=1)
    function = '<domain: "local", opset_import: ["" : 20]> Embed (t, k) => (r) { r = Gather(t, k) }'
    model.functions.append(onnx.parser.parse_function(function))
    assert generate_inputs(model).coverage.ranges == {"i": (0, 69)}


def test_max_length_is_that_of_the_position_table():
    offset_positions = make_weighted_model(
        """(int64[b, s] ids) => (float y) <int64 zero = {0}, int64 one = {1}, int64 two = {2}> {
        shape = Shape(ids) n = Gather(shape, one) r = Range(zero, n, one) p = Add(r, two)
        y = Gather(table, p) }""",
        table=(50, 2),
    )
    sliced_by_batch = make_weighted_model(
        """(int64[b, s] ids) => (float y) <int64[1] zero = {0}> {
        shape = Shape(ids) n = Gather(shape, zero) y = Slice(table, zero, n) }""",
        table=(50, 2),
    )
    models = [make_encoder(100), offset_positions, sliced_by_batch]
    assert [find_max_length(GraphIndex(model.graph)) for model in models] == [100, 48, None]


def test_only_the_scales_of_random_draws_are_zero():
    model = make_weighted_model("""(float[n, 4] x, float[3] scales) => (float[n, 4] y)
        <int64 one = {1}, int64 two = {2}> {
        gain = Gather(scales, one) scale = Gather(scales, two) r = RandomNormalLike(x)
        wide = Mul(r, x) noise = Mul(wide, scale) scaled = Mul(x, gain) y = Add(scaled, noise) }""")
    input_sets, _, coverage = generate_inputs(model)
    assert all(x.all() and list(scales == 0) == [False, False, True] for x, scales in input_sets)
    assert [item.subject for item in coverage.omissions] == ["scales[2] other than 0"]
    assert generate_inputs(model, ranges={"scales": (1, 2)}).input_sets[0][1].all()
