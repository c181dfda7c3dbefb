"""Tests of the ai.onnx.ml operators, against ONNX Runtime or against explicit values."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx_matrix
from onnx_matrix.reference.boundary import export_value
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.interpreter import Interpreter, Run
from onnx_matrix.reference.simulation import SAMPLE_COUNT, Simulation

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
STUMP_INPUT = np.float32([[0], [1]])


@pytest.fixture(scope="module")
def ort():
    return onnx_matrix.backend("ort-cpu")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_node(op, attributes, input_names=("x0",), output_names=None):
    attributes = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
    }
    output_names = output_names or ["y", "z"][: 1 + op.endswith("Classifier")]
    return helper.make_node(op, input_names, output_names, domain="ai.onnx.ml", **attributes)


def make_model(op, inputs, attributes, opset=3):
    """Return a model of one node, and its `inputs` by name. Only tensors get a declared type."""
    feeds = {f"x{index}": x for index, x in enumerate(inputs)}
    node = make_node(op, attributes, list(feeds))
    infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        if isinstance(x, np.ndarray)
        else onnx.ValueInfoProto(name=name)
        for name, x in feeds.items()
    ]
    graph = helper.make_graph([node], op, infos, [onnx.ValueInfoProto(name=x) for x in node.output])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def compute_exact(op, inputs, attributes, opset=3, reading=0):
    """Return the outputs of the exact run, and the reading count of each of its open points."""
    model, feeds = make_model(op, inputs, attributes, opset)
    simulation = Simulation(reading=reading)
    outputs = Interpreter(model).compute_outputs(feeds, simulation)
    return outputs, list(simulation.open_points.values())


def simulate_outputs(model, feeds):
    """Return for each output its values in the exact run and in each sample, stacked."""
    runs = [Run(Simulation(index)) for index in (None, *range(SAMPLE_COUNT))]
    values = Interpreter(model).evaluate_runs([feeds], runs)
    return [np.stack([item.data for item in value.items]) for value in values.values()]


def assert_agreement(ort, op, inputs, attributes, opset=3):
    """Assert that the samples cover the error of `ort`, and are not far larger than it."""
    model, feeds = make_model(op, inputs, attributes, opset)
    for actual, runs in zip(
        ort.run_model(model, feeds), simulate_outputs(model, feeds), strict=True
    ):
        assert actual.shape == runs.shape[1:]
        if actual.dtype.kind != "f" or (runs == runs[0]).all():
            assert (runs == actual).any(0).all()
            assert (runs == runs[0]).all(0).mean() > 0.9
            continue
        deviations = np.sqrt(np.square(runs[1:] - runs[0]).mean(0))
        errors = actual - runs[0]
        assert not errors[deviations == 0].any()
        ratios = errors[deviations > 0] / deviations[deviations > 0]
        assert 0.05 < np.sqrt(np.square(ratios).mean()) < 2


def make_stumps(prefix, votes):
    """Return the attributes of trees that test x <= 0.5.

    `votes` has a list of (node id, target, weight) for each tree. Node 1 is the true leaf.
    """
    tree_count = len(votes)
    rows = [(tree_id, *vote) for tree_id, items in enumerate(votes) for vote in items]
    names = (f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights"))
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)) | {
        "nodes_treeids": np.arange(tree_count).repeat(3).tolist(),
        "nodes_nodeids": [0, 1, 2] * tree_count,
        "nodes_featureids": [0, 0, 0] * tree_count,
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"] * tree_count,
        "nodes_values": [0.5, 0, 0] * tree_count,
        "nodes_truenodeids": [1, 0, 0] * tree_count,
        "nodes_falsenodeids": [2, 0, 0] * tree_count,
    }


def make_forest(rng, prefix, target_count, min_weight=0):
    """Return the attributes of 12 complete trees on 4 features, with integer thresholds."""
    tree_ids, node_ids = np.indices((12, 15)).reshape(2, -1)
    is_leaf = node_ids >= 7
    modes = np.where(is_leaf, "LEAF", rng.choice(MODES, is_leaf.size))
    attributes = {
        "nodes_treeids": tree_ids,
        "nodes_nodeids": node_ids,
        "nodes_featureids": rng.integers(4, size=is_leaf.size),
        "nodes_modes": modes,
        "nodes_values": rng.integers(-2, 3, is_leaf.size).astype(float),
        "nodes_truenodeids": (2 * node_ids + 1) * ~is_leaf,
        "nodes_falsenodeids": (2 * node_ids + 2) * ~is_leaf,
        # ONNX Runtime takes the true branch of BRANCH_NEQ for a NaN, whatever this flag is.
        "nodes_missing_value_tracks_true": rng.integers(2, size=is_leaf.size) | (modes == MODES[5]),
        f"{prefix}_treeids": tree_ids[is_leaf].repeat(target_count),
        f"{prefix}_nodeids": node_ids[is_leaf].repeat(target_count),
        f"{prefix}_ids": np.tile(range(target_count), is_leaf.sum()),
        f"{prefix}_weights": rng.uniform(min_weight, 0.08, is_leaf.sum() * target_count),
    }
    return {name: value.tolist() for name, value in attributes.items()}


def make_features(rng, dtype=np.float32):
    """Return 200 rows of 4 small integers, with some NaNs if `dtype` is a float."""
    values = [-2, -1, 0, 1, 2] + [np.nan] * (np.dtype(dtype).kind == "f")
    return rng.choice(values, (200, 4)).astype(dtype)


def make_svm(rng, class_count, kernel_type):
    vector_count = 6 * class_count
    return {
        "kernel_type": kernel_type,
        "kernel_params": [0.3, 0.2, 3.0],
        "support_vectors": rng.normal(size=4 * vector_count).tolist(),
        "vectors_per_class": [5, 7] + [6] * (class_count - 2),
        "coefficients": rng.normal(size=(class_count - 1) * vector_count).tolist(),
        "rho": rng.normal(size=class_count * (class_count - 1) // 2).tolist(),
        "classlabels_ints": list(range(5, 5 + class_count)),
    }


@pytest.mark.parametrize("function", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tree_regressor_agrees_with_ort(ort, rng, function, dtype):
    attributes = make_forest(rng, "target", 2, -0.08)
    attributes |= {"n_targets": 2, "aggregate_function": function, "base_values": [0.1, -0.2]}
    assert_agreement(ort, "TreeEnsembleRegressor", [make_features(rng, dtype)], attributes)


@pytest.mark.parametrize("post_transform", TRANSFORMS)
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_tree_classifier_agrees_with_ort(ort, rng, post_transform, dtype):
    attributes = make_forest(rng, "class", 3)
    attributes |= {"classlabels_strings": list("abc"), "post_transform": post_transform}
    assert_agreement(ort, "TreeEnsembleClassifier", [make_features(rng, dtype)], attributes)


@pytest.mark.parametrize(
    ("min_weight", "post_transform"), [(0, "NONE"), (-0.08, "NONE"), (-0.08, "LOGISTIC")]
)
def test_binary_tree_classifier_agrees_with_ort(ort, rng, min_weight, post_transform):
    attributes = make_forest(rng, "class", 1, min_weight) | {"base_values": [0.02]}
    attributes |= {"classlabels_int64s": [5, 7], "post_transform": post_transform}
    assert_agreement(ort, "TreeEnsembleClassifier", [make_features(rng)], attributes, opset=1)


@pytest.mark.parametrize("function", range(4))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tree_ensemble_agrees_with_ort(ort, rng, function, dtype):
    roots = np.arange(0, 36, 3)
    modes = np.resize(np.uint8([0, 1, 2, 3, 4, 6, 6]), 36)
    sets = [[*rng.choice(5, 2, replace=False) - 2, np.nan] for _ in range((modes == 6).sum())]
    attributes = {
        "n_targets": 2,
        "aggregate_function": function,
        "tree_roots": roots.tolist(),
        "nodes_modes": modes,
        "nodes_featureids": rng.integers(4, size=36).tolist(),
        "nodes_splits": rng.integers(-2, 3, 36).astype(dtype),
        "nodes_missing_value_tracks_true": rng.integers(2, size=36).tolist(),
        "nodes_truenodeids": np.add.outer(roots, [1, 0, 1]).ravel().tolist(),
        "nodes_falsenodeids": np.add.outer(roots, [2, 2, 0]).ravel().tolist(),
        "nodes_trueleafs": [0, 1, 1] * 12,
        "nodes_falseleafs": [0, 1, 1] * 12,
        "membership_values": np.ravel(sets).astype(dtype),
        "leaf_targetids": rng.integers(2, size=36).tolist(),
        "leaf_weights": rng.normal(size=36).astype(dtype),
    }
    model, feeds = make_model("TreeEnsemble", [make_features(rng, dtype)], attributes, 5)
    (actual,), (runs,) = ort.run_model(model, feeds), simulate_outputs(model, feeds)
    np.testing.assert_allclose(runs - actual, 0, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("weight", "expected_labels"), [(0.1, {5, 7, 9}), (0.125, {5})])
def test_tied_votes_vary_the_label_only_if_their_sums_are_rounded(weight, expected_labels):
    votes = [[(1, index % 3, weight), (2, 1, weight)] for index in range(9)]
    attributes = make_stumps("class", votes) | {"classlabels_int64s": [5, 7, 9]}
    labels, _ = simulate_outputs(*make_model("TreeEnsembleClassifier", [STUMP_INPUT], attributes))
    assert set(labels[:, 0]) == expected_labels
    assert set(labels[:, 1]) == {7}


def test_binary_forest_varies_its_label_at_one_half():
    votes = [[(1, 0, 0.1 * (index % 2)), (2, 0, 0.1)] for index in range(10)]
    attributes = make_stumps("class", votes) | {"classlabels_int64s": [5, 7]}
    labels, _ = simulate_outputs(*make_model("TreeEnsembleClassifier", [STUMP_INPUT], attributes))
    assert [set(column) for column in labels.T] == [{5, 7}, {7}]


def test_samples_cover_the_bias_of_a_thousand_equal_votes(ort):
    attributes = make_stumps("target", [[(1, 0, 0.001), (2, 0, 0.003)]] * 1000) | {"n_targets": 1}
    assert_agreement(ort, "TreeEnsembleRegressor", [STUMP_INPUT.repeat(20, 0)], attributes)


@pytest.mark.parametrize(
    ("votes", "post_transform"),
    [
        ([(1, 0, 0.7), (1, 1, 0.3), (2, 0, -0.4), (2, 1, -0.1)], "NONE"),
        ([(1, 0, 0.0), (2, 0, 0.3)], "LOGISTIC"),
    ],
)
def test_binary_tree_label_is_the_class_with_the_top_score(votes, post_transform):
    attributes = make_stumps("class", [votes])
    attributes |= {"classlabels_int64s": [5, 7], "post_transform": post_transform}
    (labels, scores), counts = compute_exact("TreeEnsembleClassifier", [STUMP_INPUT], attributes)
    assert (labels.tolist(), scores.argmax(1).tolist(), counts) == ([5, 7], [0, 1], [])


@pytest.mark.parametrize("opset", [3, 5])
def test_tree_regressor_compares_float64_thresholds_and_sums_a_leafs_votes(opset):
    attributes = make_stumps("target", [[(2, 0, 4.0), (1, 0, 1.0), (1, 0, 2.0)]])
    attributes |= {"nodes_values": None, "nodes_values_as_tensor": np.float64([0.1, 0, 0])}
    inputs = [np.float64([[0.1], [0.1 + 1e-12], [np.nan]])]
    (y,), _ = compute_exact("TreeEnsembleRegressor", inputs, attributes | {"n_targets": 1}, opset)
    assert y.tolist() == [[3], [4], [4]]


@pytest.mark.parametrize(
    "change",
    [
        {"nodes_truenodeids": [0, 0, 0]},
        {"nodes_truenodeids": [9, 0, 0]},
        {"nodes_nodeids": [0, 1, 1]},
        {"nodes_featureids": [1, 0, 0]},
        {"nodes_modes": ["BRANCH", "LEAF", "LEAF"]},
        {"target_ids": [0, 1]},
        {"base_values": [1.0, 2.0]},
        {"unknown_attribute": 1},
    ],
)
def test_invalid_tree_is_rejected(change):
    attributes = make_stumps("target", [[(1, 0, 1.0), (2, 0, 2.0)]]) | {"n_targets": 1} | change
    with pytest.raises(UndefinedError):
        compute_exact("TreeEnsembleRegressor", [STUMP_INPUT], attributes, opset=5)


@pytest.mark.parametrize(
    ("row_count", "post_transform"),
    [(1, "NONE"), (1, "LOGISTIC"), *((3, name) for name in TRANSFORMS)],
)
def test_linear_models_agree_with_ort(ort, rng, row_count, post_transform):
    inputs = [rng.random((200, 4), np.float32)]
    attributes = {
        "coefficients": rng.uniform(-0.1, 0.1, 4 * row_count).tolist(),
        "intercepts": [0.5] * row_count,
        "post_transform": post_transform,
    }
    labels = {"classlabels_ints": [5, 7, 9][: max(2, row_count)]}
    assert_agreement(ort, "LinearClassifier", inputs, attributes | labels)
    if row_count > 1:
        assert_agreement(ort, "LinearRegressor", inputs, attributes | {"targets": row_count})


def test_linear_label_varies_at_a_tie_that_an_earlier_node_rounds():
    attributes = {"coefficients": [1.0], "intercepts": [-0.3], "classlabels_ints": [5, 7]}
    model, feeds = make_model("LinearClassifier", [np.float32([[3], [3.001]])], attributes)
    model.graph.node[0].input[0] = "scaled"
    scaler = make_node("Scaler", {"offset": [0.0], "scale": [0.1]}, output_names=["scaled"])
    model.graph.node.insert(0, scaler)
    labels, scores = simulate_outputs(model, feeds)
    assert [set(column) for column in labels.T] == [{5, 7}, {7}]
    assert scores[..., 1].std(0).max() < 3e-8
    # A loop body is evaluated like this, in one sample without the exact run.
    simulations = map(Simulation, range(SAMPLE_COUNT))
    rows = [Interpreter(model).compute_outputs(feeds, item)[0] for item in simulations]
    assert [set(column) for column in np.transpose(rows)] == [{5, 7}, {7}]


@pytest.mark.parametrize("kernel_type", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("class_count", [2, 4])
def test_svms_agree_with_ort(ort, rng, kernel_type, class_count):
    inputs, attributes = (
        [rng.standard_normal((200, 4), np.float32)],
        make_svm(rng, class_count, kernel_type),
    )
    assert_agreement(ort, "SVMClassifier", inputs, attributes)
    pair_count = len(attributes["rho"])
    calibration = {"prob_a": [-0.8] * pair_count, "prob_b": [0.1] * pair_count}
    assert_agreement(ort, "SVMClassifier", inputs, attributes | calibration)
    if class_count == 2:
        attributes |= {"n_supports": 12, "vectors_per_class": None, "classlabels_ints": None}
        assert_agreement(ort, "SVMRegressor", inputs, attributes)
        assert_agreement(ort, "SVMRegressor", inputs, attributes | {"one_class": 1})


def test_svm_probabilities_are_exact_for_consistent_pairwise_probabilities(rng):
    expected = np.array([0.5, 0.3, 0.2])
    first, second = np.triu_indices(3, 1)
    attributes = make_svm(rng, 3, "RBF") | {"prob_a": [0.0] * 3}
    attributes["prob_b"] = np.log(expected[second] / expected[first]).tolist()
    (_, actual), _ = compute_exact("SVMClassifier", [np.zeros(4, np.float32)], attributes)
    np.testing.assert_allclose(actual, [expected], 1e-6)


def test_svm_label_varies_where_a_decision_is_almost_zero():
    attributes = {
        "support_vectors": [1.0, 0.0],
        "vectors_per_class": [1, 1],
        "coefficients": [0.1, -0.1],
        "rho": [-0.3],
        "classlabels_ints": [5, 7],
    }
    inputs = [np.float32([[3], [3.001], [2.999]])]
    labels, _ = simulate_outputs(*make_model("SVMClassifier", inputs, attributes))
    assert [set(column) for column in labels.T] == [{5, 7}, {5}, {7}]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_preprocessing_agrees_with_ort(ort, rng, dtype):
    x = (5 * rng.normal(size=(100, 3))).astype(dtype)
    x[0] = 0
    assert_agreement(ort, "Scaler", [x], {"offset": [0.1, 2, -3], "scale": [0.3, 7, -1.1]})
    assert_agreement(ort, "ArrayFeatureExtractor", [x, np.int64([[2], [0]])], {})
    assert_agreement(ort, "ArrayFeatureExtractor", [x[1], np.int64([2, 2])], {})
    assert_agreement(ort, "FeatureVectorizer", [x, x], {"inputdimensions": [4, 2]})
    for norm in ("MAX", "L1", "L2"):
        assert_agreement(ort, "Normalizer", [x], {"norm": norm})
    if dtype != np.int32:
        assert_agreement(ort, "OneHotEncoder", [x], {"cats_int64s": [3, -1, 0]})


STRINGS = np.array(["b", "z", "a"], object)
FLOATS = np.float32([[np.nan, 1], [0, np.nan]])


@pytest.mark.parametrize(
    ("op", "opset", "x", "attributes"),
    [
        ("Binarizer", 1, np.float32([-1, 0.5, 0.6]), {"threshold": 0.5}),
        ("Imputer", 1, FLOATS, {"imputed_value_floats": [5.0, 6], "replaced_value_float": np.nan}),
        ("Imputer", 1, np.int64([0, 1]), {"imputed_value_int64s": [9]}),
        ("OneHotEncoder", 1, STRINGS, {"cats_strings": ["a", "b"]}),
        ("OneHotEncoder", 1, FLOATS, {"cats_int64s": [1, 0]}),
        ("CategoryMapper", 1, STRINGS, {"cats_strings": ["a", "b"], "cats_int64s": [4, 8]}),
        ("CategoryMapper", 1, np.int64([8, 0]), {"cats_strings": ["a"], "cats_int64s": [8]}),
        ("LabelEncoder", 1, STRINGS, {"classes_strings": ["a", "b"], "default_int64": 9}),
        ("LabelEncoder", 1, np.int64([1, -1, 2]), {"classes_strings": ["a", "b"]}),
        ("LabelEncoder", 2, STRINGS, {"keys_strings": ["a", "b"], "values_floats": [0.1, 2]}),
        ("LabelEncoder", 2, np.array(3), {"keys_int64s": [3], "values_strings": ["c"]}),
        ("LabelEncoder", 4, FLOATS, {"keys_floats": [np.nan, 1], "values_int64s": [4, 8]}),
        (
            "LabelEncoder",
            4,
            STRINGS,
            {
                "keys_tensor": STRINGS[:2],
                "values_tensor": np.int16([4, 8]),
                "default_tensor": np.int16([9]),
            },
        ),
    ],
)
def test_lookup_agrees_with_ort(ort, op, opset, x, attributes):
    assert_agreement(ort, op, [x], attributes, opset)


@pytest.mark.parametrize(
    ("opset", "reading", "expected", "expected_counts"),
    [(4, 0, [3, 4], []), (2, 0, [2, 4], [2]), (2, 1, [3, 4], [2])],
)
def test_repeated_key_is_open_before_label_encoder_4(opset, reading, expected, expected_counts):
    attributes = {"keys_floats": [1.0, 1, np.nan], "values_int64s": [2, 3, 4]}
    (y,), counts = compute_exact(
        "LabelEncoder", [np.float32([1, np.nan])], attributes, opset, reading
    )
    assert (y.tolist(), counts) == (expected, expected_counts)


def test_one_hot_encoder_without_zeros_rejects_an_unknown_category():
    with pytest.raises(UndefinedError):
        compute_exact("OneHotEncoder", [STRINGS], {"cats_strings": ["a", "b"], "zeros": 0})


def test_zip_map_gives_a_map_for_each_row():
    model, feeds = make_model(
        "ZipMap", [np.float32([[1, 2], [3, 4]])], {"classlabels_int64s": [7, 5]}
    )
    (value,) = Interpreter(model).evaluate_runs([feeds], [Run(Simulation())]).values()
    assert export_value(value.items[0]) == [{7: 1, 5: 2}, {7: 3, 5: 4}]


def test_dict_vectorizer_orders_values_by_vocabulary():
    inputs = [{"a": 4, "c": 8, "unknown": 1}]
    (y,), counts = compute_exact("DictVectorizer", inputs, {"string_vocabulary": list("acbz")})
    assert (y.tolist(), y.dtype, counts) == ([[4, 8, 0, 0]], np.int64, [])


@pytest.mark.parametrize(
    ("entries", "attributes", "expected"),
    [
        ({3: 1.5, 1: -2.5}, {}, [-2.5, 1.5]),
        (
            {3: 1.5, 1: -2.5},
            {"cast_to": "TO_INT64", "map_form": "SPARSE", "max_map": 4},
            [0, -2, 0, 1],
        ),
        ({3: "1.5", 1: "2"}, {}, [2, 1.5]),
        ({3: "-7", 1: "2"}, {"cast_to": "TO_INT64"}, [2, -7]),
        ({3: "a", 1: "b"}, {"cast_to": "TO_STRING"}, ["b", "a"]),
    ],
)
def test_cast_map_gives_a_row_or_a_vector(entries, attributes, expected):
    for reading, expected_output in enumerate([[expected], expected]):
        (y,), counts = compute_exact("CastMap", [entries], attributes, reading=reading)
        assert (y.tolist(), counts) == (expected_output, [2])


def test_classifiers_accept_an_empty_batch(rng):
    inputs = [np.zeros((0, 4), np.float32)]
    for op, attributes in {
        "TreeEnsembleClassifier": make_forest(rng, "class", 2) | {"classlabels_int64s": [5, 7]},
        "SVMClassifier": make_svm(rng, 2, "RBF") | {"prob_a": [-1.0], "prob_b": [0.0]},
        "LinearClassifier": {"coefficients": [1.0] * 8, "classlabels_ints": [5, 7]},
    }.items():
        labels, scores = simulate_outputs(*make_model(op, inputs, attributes))
        assert (labels.shape[1:], scores.shape[1:]) == ((0,), (0, 2))
