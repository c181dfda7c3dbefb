"""Tests of faults that the noise at the output of a quantized model hides."""

import itertools
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from quantized_loops import LOOP_KINDS, make_quantized_loop
from sample_failures import make_quantized_network
from sample_models import make_weighted_model
from support import FAKES_DIRECTORY, configure_faulty_backends, configure_faulty_ort

from onnx_matrix.cases.graphs import iterate_nodes
from onnx_matrix.oracles.branches import make_names_unique
from onnx_matrix.oracles.cuts import CutForm, CutMeter
from onnx_matrix.oracles.probe_models import list_probe_taps, write_probe
from onnx_matrix.reference.graph import from_proto
from onnx_matrix.reference.interpreter import Interpreter, Run
from onnx_matrix.reference.simulation import Simulation
from onnx_matrix.reference.stepwise import compute_model_outputs

X = np.random.default_rng(1).standard_normal((64, 32), np.float32)
EVERY_SEVENTH = "(np.arange(y.size) % 7 == 0).reshape(y.shape)"


def run_backends(project, model, inputs, status=1, command=None, **backends):
    """Return the result of `model` on ort-cpu, and on a faulty fusion for each of `backends`."""
    adapter = str(FAKES_DIRECTORY / "faulty_fusion.py")
    tables = {
        name: {"extends": "ort-cpu", "adapter": adapter, "options": options}
        for name, options in backends.items()
    }
    configure_faulty_backends(project, None, **tables)
    path = project.write("net/model.onnx", model.SerializeToString())
    for index, arrays in enumerate(inputs):
        np.savez(path.with_name(f"inputs_{index}.npz"), **arrays)
    options = {"command": command} if command else {}
    project("run", "ort-cpu", *backends, "--cases=net", "-n1", status=status, **options)
    return {name: project.read_results(name)["net"] for name in ("ort-cpu", *backends)}


def wrap_in_branches(model):
    """Return `model` with its nodes in both branches of an If, as in a merged decoder."""
    graph = model.graph
    branches = {
        f"{name}_branch": helper.make_graph(graph.node, name, [], graph.output)
        for name in ("then", "else")
    }
    del graph.node[:]
    graph.node.append(helper.make_node("If", ["condition"], ["y"], **branches))
    graph.input.append(helper.make_tensor_value_info("condition", onnx.TensorProto.BOOL, [1]))
    return model


@pytest.mark.slow
def test_fault_that_a_further_output_removes_is_no_pass(project):
    results = run_backends(
        project,
        make_quantized_network(),
        [{"x": X}],
        across_cut={"fused": ["q5", "d5"], "factor": 1.1},
        any_output={},
    )
    assert results["ort-cpu"]["outcome"] == "pass"
    assert results["across_cut"]["outcome"] == "mismatch"
    assert results["across_cut"]["message"].startswith("the segment q4 -> q6 (")
    assert results["any_output"]["doubt"] == "not reproduced"


@pytest.mark.slow
def test_fault_in_a_branch_is_named_by_its_segment(project):
    inputs = [{"x": X, "condition": [value]} for value in (False, True)]
    model = wrap_in_branches(make_quantized_network())
    results = run_backends(project, model, inputs, wrong={"fused": []})
    assert results["ort-cpu"]["outcome"] == "pass"
    assert results["wrong"]["message"].startswith("the segment q5 -> q6 (")


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [x if x == "scan" else pytest.param(x, marks=pytest.mark.longest) for x in LOOP_KINDS],
)
def test_fault_in_a_body_is_named_by_its_segment(project, kind):
    inputs = [{"start": X, "count": count} for count in (2, 0)]
    results = run_backends(project, make_quantized_loop(kind), inputs, wrong={"fused": []})
    assert results["ort-cpu"]["outcome"] == "pass"
    assert results["wrong"]["message"].startswith("the segment q5 -> q6 (")
    assert results["wrong"]["graph"]["nodes"]


@pytest.mark.slow
@pytest.mark.longest
def test_body_that_no_probe_can_return_is_no_pass(project):
    inputs = [{"start": X, "count": 0}]
    results = run_backends(project, make_quantized_loop("ragged scan"), inputs, 0, wrong={})
    assert results["wrong"]["doubt"] == "segments failed"


@pytest.mark.slow
@pytest.mark.longest
@pytest.mark.parametrize("opset", [17, 16])
def test_fault_in_a_function_with_a_default_is_no_pass(project, opset):
    model = make_quantized_network()
    graph, names = model.graph, [tensor.name for tensor in model.graph.initializer]
    for attribute in (x for node in graph.node for x in node.attribute if x.name == "alpha"):
        attribute.CopyFrom(helper.make_attribute_ref("alpha", attribute.type))
        attribute.ref_attr_name = "alpha"
    opsets, default = [helper.make_opsetid("", opset)], helper.make_attribute("alpha", 0.5)
    model.functions.append(
        helper.make_function("local", "F", ["x", *names], ["y"], graph.node, opsets, [], [default])
    )
    model.opset_import.add(domain="local", version=1)
    model.ir_version = 9
    del graph.node[:]
    graph.node.append(helper.make_node("F", ["x", *names], ["y"], domain="local"))
    results = run_backends(project, model, [{"x": X}], int(opset == 17), wrong={"fused": []})
    if opset == 17:
        assert results["ort-cpu"]["outcome"] == "pass"
        assert "Tanh" in results["wrong"]["segment"]
    else:
        assert results["wrong"]["message"].endswith("cannot inline the quantized function F")


@pytest.mark.slow
def test_fault_on_any_one_data_set_is_named_by_its_segment(project):
    source = "from onnx_matrix.oracles import probes; probes._MAX_BATCH_ELEMENTS = 30_000\n"
    inputs = [{"x": x} for x in (X, X[:33], X[1:], X[::-1], X[:1])]
    results = run_backends(
        project,
        make_quantized_network(),
        inputs,
        command=[sys.executable, "-c", f"{source}import onnx_matrix.__main__"],
        size={"fused": [], "when": "len(x[0]) == 33"},
        value={"fused": [], "when": f"abs(x[0][0, 0] - {X[-1, 0]}) < 1e-6"},
    )
    assert results["ort-cpu"]["outcome"] == "pass"
    for name, index in (("size", 1), ("value", 3)):
        assert results[name]["segment"].startswith("q5 -> q6 (")
        assert f"data set {index}, " in results[name]["message"]


@pytest.mark.parametrize("kind", LOOP_KINDS)
def test_each_probe_returns_every_value_of_a_cut_in_a_body(tmp_path, kind):
    model, runs = make_names_unique(make_quantized_loop(kind, 1)), [Run(Simulation())]
    inputs, values = {"start": X[:32], "count": np.array(3)}, {}
    interpreter = Interpreter(model)
    nodes = interpreter.graph.iterate_nodes()
    meter = CutMeter(runs, [node.outputs[0] for node in nodes if node.op == "QuantizeLinear"])

    def record_value(name, value, runs):
        values.setdefault(name, []).append(value.items[0].array.ravel())
        return meter.visit_body_value(name, value, runs)

    expected = interpreter.evaluate_runs([inputs], runs, on_body_value=record_value)["end"]
    forms = {name: value.items[0] for name, value in meter.collect_results().items()}
    assert len(forms) == (4 if kind == "twins" else 2)
    for taps in list_probe_taps(interpreter.graph, forms):
        names = write_probe(model, taps, tmp_path / "probe.onnx")
        onnx.checker.check_model(probe := onnx.load(tmp_path / "probe.onnx"), full_check=True)
        row = Interpreter(probe).compute_outputs(inputs, Simulation())
        outputs = dict(zip(names, row, strict=True))
        np.testing.assert_array_equal(outputs["end"], expected.items[0].array)
        for tap in taps:
            stream = tap.read_value(outputs[tap.output_name])
            np.testing.assert_array_equal(stream, np.concatenate(values[tap.cut]), strict=True)


def test_pair_with_several_readers_keeps_them_in_a_probe():
    model = make_quantized_network(2)
    model.graph.node.append(helper.make_node("Add", ["d1", "y"], ["sum"]))
    forms = {f"q{index}": CutForm(np.dtype(np.uint8), (1, 32), 32) for index in range(3)}
    taps = list_probe_taps(from_proto(model.graph), forms)[1]
    assert [tap.is_in_series for tap in taps] == [True, False, True]


def test_each_probe_computes_the_model_and_its_cut_tensors(tmp_path):
    model = make_quantized_network(3)
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    names = [f"q{index}" for index in range(4)]
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    expected, *values = compute_model_outputs(exposed, [X])
    cuts = dict(zip(names, values, strict=True))
    forms = {name: CutForm(x.dtype, x.shape, x.size) for name, x in cuts.items()}
    probe_taps = list_probe_taps(from_proto(model.graph), forms)
    assert [len(taps) for taps in probe_taps] == [4, 4, 2, 2]
    for taps in probe_taps:
        output_names = write_probe(model, taps, tmp_path / "probe.onnx")
        onnx.checker.check_model(probe := onnx.load(tmp_path / "probe.onnx"), full_check=True)
        outputs = dict(zip(output_names, compute_model_outputs(probe, [X]), strict=True))
        np.testing.assert_array_equal(outputs["y"], expected)
        for tap in taps:
            value = tap.read_value(outputs[tap.name])
            np.testing.assert_array_equal(value, cuts[tap.cut], strict=True)


def make_product(name, source, weights):
    """Return the text of a MatMulNBits, without the attributes that `make_int4_model` adds."""
    return f"{name} = com.microsoft.MatMulNBits({source}, {weights}, {weights}_scales)"


def make_int4_model(graph, **weight_shapes):
    """Return a model of `graph`, whose products have random weights of the given (K, N)."""
    model, random = make_weighted_model(graph), np.random.default_rng(0)
    for name, (depth, width) in weight_shapes.items():
        levels = random.integers(256, size=(width, depth // 32, 16), dtype=np.uint8)
        scales = np.full(width * depth // 32, 0.04, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(levels, name))
        model.graph.initializer.append(numpy_helper.from_array(scales, f"{name}_scales"))
        attributes = {"K": depth, "N": width, "bits": 4, "block_size": 32, "accuracy_level": 4}
        for node in (x for x in iterate_nodes(model.graph.node) if name in x.input):
            node.attribute.extend(itertools.starmap(helper.make_attribute, attributes.items()))
    return model


def run_faulty_outputs(project, model, x, output, **faults):
    """Return the results of `model` on ort-cpu, and on a backend with `output` and `faults`."""
    configure_faulty_ort(project, wrong={"output": output, **faults})
    np.savez(project.write("net/model.onnx", model.SerializeToString()).with_name("x.npz"), x=x)
    project("run", "ort-cpu", "wrong", "--cases=net", "-n1")
    return [project.read_results(name)["net"] for name in ("ort-cpu", "wrong")]


@pytest.mark.slow
def test_element_whose_noise_eight_samples_underestimate_passes(project):
    model = make_int4_model(
        f"""(float[n, 1, 32] x) => (float[n, 1, 32] y) {{
            {make_product("gate", "x", "a")} {make_product("up", "x", "b")}
            sigmoid = Sigmoid(gate) silu = Mul(gate, sigmoid) hidden = Mul(silu, up)
            {make_product("y", "hidden", "c")} }}""",
        a=(32, 1536),
        b=(32, 1536),
        c=(1536, 32),
    )
    # With this seed, as with about one in 40, an element of `hidden` is beyond the pass limit.
    x = np.random.default_rng(18).standard_normal((24, 1, 32), np.float32)
    right, wrong = run_faulty_outputs(project, model, x, "y * 1.01")
    assert right["outcome"] == "pass"
    assert wrong["outcome"] == "unverified" and wrong["message"].startswith("in a segment")


@pytest.mark.slow
@pytest.mark.longest
def test_noise_of_a_segment_in_a_body_is_estimated_again(project):
    model = make_int4_model(
        f"""(float[n, 4, 32] x) => (float[n, 4, 32] y) {{
            y = Scan(x) <num_scan_inputs = 1, body = body(float[4, 32] row) => (float[4, 32] end) {{
                {make_product("product", "row", "a")} hidden = Tanh(product)
                {make_product("end", "hidden", "b")} }}> }}""",
        a=(32, 64),
        b=(64, 32),
    )
    output = f"y * (1 + 0.02 * (y.shape[-1] == 32) * {EVERY_SEVENTH})"
    right, wrong = run_faulty_outputs(project, model, X.reshape(16, 4, 32), output)
    assert (right["outcome"], wrong["doubt"]) == ("pass", "noise")


@pytest.mark.slow
@pytest.mark.longest
def test_unsorted_top_k_keeps_its_ties_when_its_noise_is_estimated_again(project):
    model = make_int4_model(
        f"""(float[n, 4, 32] x) => (float[n, 4, 16] y, int64[n, 4, 16] indices)
            <int64[1] k = {{16}}> {{
            {make_product("product", "x", "a")} hidden = Tanh(product)
            {make_product("logits", "hidden", "b")} scores = Exp(logits)
            y, indices = TopK<sorted = 0>(scores, k) }}""",
        a=(32, 64),
        b=(64, 64),
    )
    x = np.random.default_rng(0).standard_normal((6, 4, 32), np.float32)
    output = f"y * (1 + 0.3 * (y.shape[-1] == 16) * (y.dtype.kind == 'f') * {EVERY_SEVENTH})"
    right, wrong = run_faulty_outputs(project, model, x, output)
    assert (right["outcome"], wrong["doubt"]) == ("pass", "noise")


@pytest.mark.slow
@pytest.mark.longest
@pytest.mark.parametrize(("length", "outcome"), [(64, "mismatch"), (50, "unverified")])
def test_fault_before_an_output_with_a_mask_is_no_pass(project, length, outcome):
    model = make_quantized_network()
    model.graph.input.append(helper.make_tensor_value_info("mask", onnx.TensorProto.BOOL, ["n"]))
    project.write("net/data.json", '{"outputs": {"y": {"mask": "mask"}}}')
    inputs = [{"x": X, "mask": np.arange(64) < length}]
    results = run_backends(project, model, inputs, None, wrong={"fused": [], "factor": 1.03})
    assert (results["ort-cpu"]["outcome"], results["wrong"]["outcome"]) == ("pass", outcome)
    assert "q5 -> q6 (" in results["wrong"]["message"]


@pytest.mark.slow
def test_segment_whose_error_no_turned_decision_explains_is_no_pass(project):
    model = make_int4_model(
        f"""(float[n, 32] x) => (float[n, 32] y) <float zero = {{0}}, float gap = {{40}}> {{
            {make_product("product", "x", "a")} is_positive = Greater(product, zero)
            offset = Where(is_positive, gap, zero) tanh = Tanh(product) hidden = Add(tanh, offset)
            {make_product("y", "hidden", "b")} }}""",
        a=(32, 64),
        b=(64, 32),
    )
    right, wrong = run_faulty_outputs(project, model, X[:4], "y", replace={"Tanh": "Softsign"})
    assert (right["outcome"], wrong.get("doubt")) == ("pass", "ties")
