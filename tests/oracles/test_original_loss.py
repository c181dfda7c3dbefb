"""Tests of what a quantized copy may lose of its original, and of who is blamed otherwise."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from sample_models import make_model

from onnx_matrix.oracles.weights import Grouping

SIGNATURE = "(float[n, 64] x) => (float[n, 10] logits)"
LAYERS = "a = Add(m0, b0) r = Relu(a) {} logits = Add(m1, b1)"
GAIN_ADAPTER = """
from types import SimpleNamespace

import onnxruntime


def prepare(model, device):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [value.name for value in session.get_inputs()]
    return SimpleNamespace(run=lambda x: [y * 1.1 for y in session.run(None, dict(zip(names, x)))])
"""
FLOAT_PRODUCTS = ("m0 = MatMul(x, w0)", "m1 = MatMul(r, w1)")


def make_constants():
    """Return the constants of a two-layer classifier, and its inputs."""
    generator = np.random.default_rng(0)
    shapes = {"w0": (64, 64), "b0": (64,), "w1": (64, 10), "b1": (10,)}
    constants = {name: generator.normal(0, 1 / 8, shape) for name, shape in shapes.items()}
    centers = generator.normal(0, 1, (10, 64))
    hidden = np.maximum(0, centers @ constants["w0"] + constants["b0"])
    constants["w1"] += np.linalg.pinv(hidden) * 8  # Each center gets a clear top class.
    inputs = centers.repeat(20, 0) + generator.normal(0, 0.2, (200, 64))
    return {k: v.astype(np.float32) for k, v in constants.items()}, inputs.astype(np.float32)


def quantize_weights(constants, form, max_level=None):
    """Return `constants` with each matrix wN as the levels qN and scales sN, and its products."""
    constants, products = dict(constants), []
    for index, source in enumerate("xr"):
        w, q, s, m = (f"{letter}{index}" for letter in "wqsm")
        weights = constants.pop(w)
        if form == "nbits":
            blocks = weights.T.reshape(-1, 2, 32)
            scales = np.abs(blocks).max(2) / 7
            levels = (np.rint(blocks / scales[..., None]) + 8).astype(np.uint8)
            constants |= {q: levels[..., ::2] | levels[..., 1::2] << 4, s: scales}
            attributes = f"K = 64, N = {len(blocks)}, block_size = 32"
            products.append(f"{m} = com.microsoft.MatMulNBits<{attributes}>({source}, {q}, {s})")
            continue
        dtype, level = (ml_dtypes.int4, 7) if form == "int4" else (np.int8, max_level or 63)
        scales = np.asarray(np.abs(weights).max(None if form == "dynamic" else 0) / level)
        scales = np.where(scales == 0, 1, scales).astype(np.float32)
        constants |= {q: np.rint(weights / scales).astype(dtype), s: scales}
        products.append(
            f"{m}q, {m}s, {m}z = DynamicQuantizeLinear({source}) {m}i = MatMulInteger({m}q, {q}, "
            f"{m}z) {m}f = Cast<to = 1>({m}i) {m}p = Mul({m}s, {s}) {m} = Mul({m}f, {m}p)"
            if form == "dynamic"
            else f"{w} = DequantizeLinear({q}, {s}) {FLOAT_PRODUCTS[index]}"
        )
    return constants, products


def write_classifier(project, name, constants, products=FLOAT_PRODUCTS):
    """Write the classifier with `constants` and the nodes `products` to the file `name`."""
    model = make_model(f"{SIGNATURE} {{ {products[0]} {LAYERS.format(products[1])} }}")
    del model.opset_import[:]
    model.opset_import.add(domain="", version=21)
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), key) for key, value in constants.items()
    )
    project.write(name, model.SerializeToString())


def run_copies(project, original, inputs, copies, backend="ort-cpu"):
    """Run each of `copies`, which are constants and products by name. Return the results."""
    write_classifier(project, "original.onnx", original)
    np.savez(project.directory / "original.npz", x=inputs)
    for name, copy in copies.items():
        write_classifier(project, f"copies/{name}.onnx", *copy)
    project("run", backend, "--cases=copies", "--original=original.onnx", "--out=o")
    return project.read_results(out="o")


def change_element(constants, name, index, factor=1.0, offset=0.0):
    """Return `constants` with the flat element `index` of `name` scaled and shifted."""
    changed = constants[name].copy()
    changed.flat[index] = changed.flat[index] * factor + offset
    return constants | {name: changed}


@pytest.mark.parametrize(
    "form",
    ["nbits", *(pytest.param(x, marks=pytest.mark.slow) for x in ("int8", "int4", "dynamic"))],
)
def test_wrong_scale_or_bias_is_named_and_a_correct_copy_passes(project, form):
    original, inputs = make_constants()
    constants, products = quantize_weights(original, form)
    copies = {
        "correct": (constants, products),
        "scale": (change_element(constants, "s1", 0, factor=1.12), products),
        "bias": (change_element(constants, "b1", 3, offset=0.2), products),
    }
    results = run_copies(project, original, inputs, copies)
    assert [results[name]["outcome"] for name in copies] == ["pass", "mismatch", "mismatch"]
    _, gain = results["scale"]["message"].split("the copy's constant q1 has a gain of about ")
    assert float(gain.split()[0]) == pytest.approx(1.12, abs=0.05)  # A block has only 32 values.
    assert "the copy's constant b1 differs" in results["bias"]["message"]
    (errors,) = results["correct"]["measures"]["outputs"]
    assert errors["runtime_l2_error"] < errors["copy_l2_error"] * 2


@pytest.mark.longest
@pytest.mark.slow
@pytest.mark.parametrize("form", ["nbits", "int8"])
def test_constants_that_are_changed_on_purpose_pass(project, form):
    original, inputs = make_constants()
    w0, b0, w1, b1 = (original[name] for name in ("w0", "b0", "w1", "b1"))
    hidden = np.maximum(0, inputs @ w0 + b0)

    def equalize_layers(factors):
        return original | {"w0": w0 * factors, "b0": b0 * factors, "w1": w1 / factors[:, None]}

    one_factor = np.ones(64, np.float32)
    one_factor[hidden.mean(0).argmax()] = 1.3
    limit = np.quantile(np.abs(w0), 0.998).astype(np.float32)
    sources = {
        "equalized": equalize_layers(np.linspace(0.7, 1.4, 64, dtype=np.float32)),
        "one_channel_equalized": equalize_layers(one_factor),
        "clipped": original | {"w0": w0.clip(-limit, limit)},
    }
    copies = {name: quantize_weights(x, form) for name, x in sources.items()}
    constants, products = quantize_weights(original, "int4")
    errors = constants["q1"].astype(np.float32) * constants["s1"] - w1
    copies["bias_corrected"] = constants | {"b1": b1 - hidden.mean(0) @ errors}, products
    if form == "int8":
        del copies["clipped"]  # Its loss is several times that of 8-bit steps.
    results = run_copies(project, original, inputs, copies)
    assert {name: (x["outcome"], x["message"]) for name, x in results.items()} == dict.fromkeys(
        copies, ("pass", "")
    )


def test_dead_channel_is_harmless_and_does_not_hide_a_fault(project):
    original, inputs = make_constants()
    original["w0"][:, 5] = 0  # Its scale is then 1.
    constants, products = quantize_weights(original, "int8")
    leaky = [products[0], products[1].replace("MatMul(r,", "MatMul(l,")]
    leaky[1] = f"l = LeakyRelu<alpha = 0.1>(a) {leaky[1]}"
    copies = {"correct": (constants, products), "leaky": (constants, leaky)}
    results = run_copies(project, original, inputs, copies)
    assert [results[name]["outcome"] for name in copies] == ["pass", "mismatch"]
    assert "the copy loses more than" in results["leaky"]["message"]


def test_runtime_is_blamed_for_its_own_error(project):
    project.write("gain.py", GAIN_ADAPTER)
    project.configure_backend("gain", extends="ort-cpu", adapter="gain.py")
    original, inputs = make_constants()
    copies = {"correct": quantize_weights(original, "nbits")}
    result = run_copies(project, original, inputs, copies, "gain")["correct"]
    assert result["outcome"] == "mismatch" and "the runtime is at fault" in result["message"]
    assert result["measures"]["outputs"][0]["runtime_l2_error"] == pytest.approx(0.1)


@pytest.mark.slow
def test_saturation_by_calibration_passes_unless_the_range_is_far_too_narrow(project):
    original, inputs = make_constants()
    constants, products = quantize_weights(original, "int8")
    quantized = "xq = QuantizeLinear(x, xs, xz) xd = DequantizeLinear(xq, xs, xz) "
    products[0] = quantized + products[0].replace("MatMul(x,", "MatMul(xd,")
    copies = {
        name: (constants | {"xs": np.float32(limit / 127), "xz": np.uint8(128)}, products)
        for name, quantile in {"percentile": 0.999, "narrow": 0.9}.items()
        for limit in [np.quantile(np.abs(inputs), quantile)]
    }
    results = run_copies(project, original, inputs, copies)
    assert [results[name]["outcome"] for name in copies] == ["pass", "mismatch"]
    assert "calibrated ranges" in results["narrow"]["message"]


@pytest.mark.slow
def test_rounding_with_error_feedback_passes(project):
    original, inputs = make_constants()
    constants, products = quantize_weights(original, "int4")
    weights, levels = original["w0"] / constants["s0"], []
    covariance = inputs.T @ inputs / len(inputs)
    factor = np.linalg.cholesky(np.linalg.inv(covariance + np.eye(64) / 100)).T
    for index in range(64):  # GPTQ moves each row's rounding error into the later rows.
        levels.append(np.rint(weights[index]).clip(-8, 7))
        weights = weights - np.outer(
            factor[index] / factor[index, index], weights[index] - levels[-1]
        )
    copies = {"gptq": (constants | {"q0": np.array(levels).astype(ml_dtypes.int4)}, products)}
    assert run_copies(project, original, inputs, copies)["gptq"]["outcome"] == "pass"


def test_copy_with_coarse_steps_does_not_pass(project):
    original, inputs = make_constants()
    copies = {"ternary": quantize_weights(original, "int8", max_level=1)}
    result = run_copies(project, original, inputs, copies)["ternary"]
    assert result["outcome"] == "mismatch" and "too coarse" in result["message"]


def test_owner_tolerance_replaces_the_derived_loss(project):
    original, inputs = make_constants()
    constants, products = quantize_weights(original, "int8")
    copies = {
        "wide/model": (change_element(constants, "b1", 3, offset=0.2), products),
        "narrow/model": (constants, products),
    }
    project.write("copies/wide/data.json", '{"atol": 1}')
    project.write("copies/narrow/data.json", '{"atol": 1e-4, "rtol": 0}')
    results = run_copies(project, original, inputs, copies)
    assert {name: x["outcome"] for name, x in results.items()} == {
        "wide": "pass",
        "narrow": "mismatch",
    }


@pytest.mark.parametrize(
    "grouping",
    [Grouping((3, 5, 2)), Grouping((3, 5, 2), 1), Grouping((3, 5, 2), 1, 2), Grouping((4,), -1, 4)],
)
def test_merge_groups_inverts_split_groups(grouping):
    array = np.arange(np.prod(grouping.shape)).reshape(grouping.shape)
    assert (grouping.merge_groups(grouping.split_groups(array, mode="edge")) == array).all()
