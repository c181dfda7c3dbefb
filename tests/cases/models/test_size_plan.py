"""The sizes of generated data sets: relations, limits, ranges and the budget."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_models import generate_inputs, make_encoder, make_weighted_model

from onnx_matrix.cases.case import Omission, OmissionReason

# No name says that `k` is a cache, or that `bias` spans it.
JOINED_GRAPH = """(float[b, t] bias, float[b, n, 4] x, float[b, p, 4] k) => (float y)
    <int64[1] axis = {1}> { keys = Concat<axis = 1>(k, x) kt = Transpose<perm = [0, 2, 1]>(keys)
    scores = MatMul(x, kt) wide = Unsqueeze(bias, axis) y = Add(scores, wide) }"""
SIZE_RANGES = st.lists(st.integers(2, 90), min_size=2, max_size=2, unique=True).map(sorted)


def list_sizes(model, name, shapes=None):
    """Return the size of the dimension `name` in each data set that is generated for `model`."""
    return [sizes[name] for sizes in generate_inputs(model, shapes).coverage.sizes]


def test_sizes_lie_on_both_sides_of_tile_widths():
    model = make_encoder(position_count=2000)
    for name in ("batch", "seq"):
        assert {size % 16 for size in list_sizes(model, name) if size > 8} >= {0, 1, 15}
    assert max(list_sizes(model, "batch")) > 64 and max(list_sizes(model, "seq")) > 512


@pytest.mark.parametrize("position_count", [10, 100])
def test_longest_sequence_fills_the_position_table(position_count):
    coverage = generate_inputs(make_encoder(position_count)).coverage
    assert max(sizes["seq"] for sizes in coverage.sizes) == position_count
    assert coverage.omissions == (
        Omission(f"seq above {position_count}", OmissionReason.POSITION_TABLE),
    )


def test_sizes_shrink_with_the_work_of_the_model_and_are_then_omitted():
    coverages = []
    for width in (8, 1 << 17):
        model = make_weighted_model("(float[b, s, d] x) => (float y) { y = MatMul(x, w) }")
        model.graph.initializer.add(name="w", data_type=1, dims=[8, width])
        coverages.append(generate_inputs(model).coverage)
    lengths = [max(sizes["s"] for sizes in coverage.sizes) for coverage in coverages]
    assert lengths[0] > lengths[1] > 64 and not coverages[1].omissions
    model.graph.initializer[0].dims[1] <<= 7
    assert generate_inputs(model).coverage.omissions == (
        Omission("b above 4", OmissionReason.BUDGET),
        Omission("s above 21", OmissionReason.BUDGET),
    )


@pytest.mark.parametrize("shapes", [{}, {"t": (5,)}, {"t": (40,), "n": (3,)}, {"p": (0,)}])
def test_total_is_the_sum_that_the_graph_concatenates(shapes):
    for sizes in generate_inputs(make_weighted_model(JOINED_GRAPH), shapes).coverage.sizes:
        assert sizes["t"] == sizes["p"] + sizes["n"] and sizes["n"] > 0
        assert all((sizes[name],) == shape for name, shape in shapes.items())


def test_sizes_follow_weights_broadcasts_and_declared_expressions():
    model = make_weighted_model(
        """(float[?, ?] x, float[?, ?] z, float[rows, 3] c, float[m] d) => (float y)
        { a = MatMul(x, v) b = Gemm<transB = 1>(z, w) y = Sum(a, b, c) }""",
        v=(5, 3),
        w=(3, 6),
    )
    model.graph.input[3].type.tensor_type.shape.dim[0].dim_param = "2*rows - 1"
    for x, z, c, d in generate_inputs(model).input_sets:
        assert (x.shape, z.shape, d.shape) == ((len(c), 5), (len(c), 6), (2 * len(c) - 1,))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(SIZE_RANGES, SIZE_RANGES, st.sampled_from(["t", "n", "p"]))
def test_required_sets_have_the_ends_of_each_range_and_no_set_leaves_it(batches, lengths, name):
    requested = {"b": (tuple(batches),), name: (tuple(lengths),)}
    all_sizes = generate_inputs(make_weighted_model(JOINED_GRAPH), requested).coverage.sizes
    assert all(sizes["t"] == sizes["p"] + sizes["n"] for sizes in all_sizes)
    for key, (bounds,) in requested.items():
        sizes = [item[key] for item in all_sizes]
        assert (min(sizes), max(sizes)) == (min(sizes[:3]), max(sizes[:3])) == bounds
