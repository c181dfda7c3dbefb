"""Verdicts on models whose calls form sequences."""

import numpy as np
import pytest
from onnx import numpy_helper
from sample_decoders import make_plain_decoder, write_decoders
from support import configure_faulty_ort

from onnx_matrix.cases.case import Case, FileSource
from onnx_matrix.cases.loading import open_case
from onnx_matrix.oracles import exact, exact_cache

slow = pytest.mark.slow
longest = [slow, pytest.mark.longest]
IS_LOGITS, PAST = "(y.ndim == 3)", "x[-1].shape[2]"


def run_decoders(project, backend, *options, status):
    text = project("run", backend, "--cases=tree", *options, status=status).text
    return project.read_results(backend), text


def test_correct_backend_passes_each_form_of_model(project):
    write_decoders(project, "plain", "fused", "merged", "recurrent")
    results, _ = run_decoders(project, "ort-cpu", status=0)
    assert [result["outcome"] for result in results.values()] == ["pass"] * 5
    assert "its own state" in results["recurrent"]["notes"]["coverage"]["modes"]
    for name in ("plain", "fused", "merged/decoder_model_merged"):
        divergence = results[name]["measures"]["divergence"]
        assert divergence["max_kl"] < 1e-8 and divergence["stepping_kl"] < 1e-8
        assert divergence["greedy_tokens"] == 7 and "greedy_difference" not in divergence
        assert divergence["top1"]["low"] < divergence["top1"]["value"] == 1


@pytest.mark.parametrize(
    ("fault", "call"),
    [
        pytest.param(
            {"output": f"y * (1 + 1e-3 * ({PAST} == 0))"},
            "generation, 17 tokens on an empty cache",
            id="prompt",
            marks=slow,
        ),
        pytest.param(
            {"output": f"y * (1 + 1e-3 * {IS_LOGITS} * ({PAST} == 19))"},
            "generation, step 3 at position 19",
            id="third step",
            marks=slow,
        ),
        pytest.param(
            {"output": "y if y.ndim == 3 else y.astype('float16')"},
            "generation, step 1 at position 17",  # Only its own cache makes these logits wrong.
            id="cache",
        ),
        pytest.param(
            {"inputs": "[x[0], np.ones_like(x[1]), *x[2:]]"},
            "a padded batch",
            id="mask",
            marks=longest,
        ),
        pytest.param(
            {"output": f"y * (1 + 1e-3 * {IS_LOGITS} * (64 < {PAST} < 70))"},
            "a continued cache, step 4 at position 65",
            id="positions",
            marks=slow,
        ),
        pytest.param(
            {"inputs": "[x[0] % 48, *x[1:]]"}, "generation", id="vocabulary", marks=longest
        ),
        pytest.param({"output": "y * (len(y) <= 32)"}, "a large batch", id="batch", marks=longest),
    ],
)
def test_planted_fault_blocks_and_replays(project, fault, call):
    write_decoders(project, "plain", "fused")
    configure_faulty_ort(project, mine=fault)
    arguments = ("--baseline=ort-cpu", "--candidate=mine", "--cases=tree", "--out=gate")
    assert "NOT QUALIFIED" in project("qualify", *arguments, status=1).text
    results = project.read_results("mine", "gate")
    for result in results.values():
        assert result["outcome"] == "mismatch"
        assert result["message"].startswith(f"on generated inputs, in {call}")
        assert ": output logits" in result["message"].splitlines()[0]
    saved = ("--include=plain", "--inputs", results["plain"]["notes"]["kept"])
    replayed, _ = run_decoders(project, "mine", *saved, status=1)
    assert replayed["plain"]["differences"] == results["plain"]["differences"]


def test_padding_may_hold_anything(project):
    write_decoders(project, "plain")
    is_padding = "(x[1][:, -y.shape[-2]:] == 0).reshape(len(y), *[1] * (y.ndim - 3), -1, 1)"
    configure_faulty_ort(project, mine={"output": f"np.where({is_padding}, 7, y)"})
    assert run_decoders(project, "mine", status=0)[0]["plain"]["outcome"] == "pass"


def test_state_that_is_ignored_after_the_first_step_is_a_mismatch(project):
    write_decoders(project, "recurrent")
    # Generated states are normal, so only the model's own state lies within [-1, 1].
    configure_faulty_ort(project, mine={"inputs": "[x[0], x[1] * (abs(x[1]).max() > 1)]"})
    results, _ = run_decoders(project, "mine", status=1)
    assert "in its own state, step 2: output y" in results["recurrent"]["message"]


def test_error_in_a_valid_mode_is_named_and_no_pass(project):
    write_decoders(project, "plain")
    configure_faulty_ort(project, mine={"output": f"1 / 0 if {PAST} == 6 else y"})
    result = run_decoders(project, "mine", status=1)[0]["plain"]
    assert result["outcome"] == "error"
    assert "in a continued cache, 57 tokens on a cache of 6" in result["message"]


def test_calls_that_the_model_rejects_are_named(project):
    # The offset hides the table's size, so that calls exceed it.
    hidden_table = {"offsets = Gather(wpe,": "t = Neg(wpe) offsets = Gather(t,"}
    project.write("tree/model.onnx", make_plain_decoder(65, hidden_table).SerializeToString())
    (result,) = run_decoders(project, "ort-cpu", status=0)[0].values()
    assert result["outcome"] == "pass"
    assert [subject["subject"] for subject in result["notes"]["coverage"]["omissions"]] == [
        "a long prompt, 130 tokens on an empty cache and the later calls",
        "a continued cache, step 4 at position 65 and the later calls",
    ]


def test_decoder_that_rejects_every_step_on_its_own_cache_is_invalid(project):
    write_decoders(project, "plain")
    # Only the single token of the long context can lie within the vocabulary.
    results, _ = run_decoders(project, "ort-cpu", "--range=input_ids=0:200", status=1)
    assert results["plain"]["outcome"] == "invalid"


def test_model_whose_steps_differ_from_a_prompt_is_unverified(project):
    forgets_cache = {"Concat<axis = 2>(past_value, v)": "Concat<axis = 2>(v, past_value)"}
    project.write("tree/model.onnx", make_plain_decoder(200, forgets_cache).SerializeToString())
    project("run", "ort-cpu", "--cases=tree")
    (result,) = project.read_results().values()
    assert (result["outcome"], result["doubt"]) == ("unverified", "stepping")
    assert "a continued cache, step 1" in result["message"]


def test_result_does_not_depend_on_how_runs_are_grouped(project, monkeypatch):
    write_decoders(project, "fused")
    source = FileSource(bytes(project.directory / "tree/fused/model.onnx"))
    monkeypatch.setattr(exact_cache, "_MIN_SECONDS", float("inf"))
    with open_case(Case(id="fused", suite="models", source=source)) as opened:
        together = exact.Reference(*opened).simulate_rounding()
        monkeypatch.setattr(exact, "_MAX_GROUP_BYTES", 1)
        apart = exact.Reference(*opened).simulate_rounding()
    for first, second in zip(together, apart, strict=True):
        np.testing.assert_array_equal(first.values["logits"], second.values["logits"])
        np.testing.assert_array_equal(first.noise[0].deviations, second.noise[0].deviations)


@pytest.mark.longest
@pytest.mark.slow
@slow
def test_copy_is_compared_with_its_original_in_steps(project):
    original, copy = make_plain_decoder(), make_plain_decoder()
    for values in (copy.graph.input, copy.graph.output):
        values.reverse()
    project.write("original.onnx", original.SerializeToString())
    project.write("tree/model.onnx", copy.SerializeToString())
    (result,) = run_decoders(project, "ort-cpu", "--original=original.onnx", status=0)[0].values()
    assert result["outcome"] == "pass"
    table = next(tensor for tensor in copy.graph.initializer if tensor.name == "wpe")
    positions = numpy_helper.to_array(table).copy()
    positions[64:] = 0
    table.raw_data = positions.tobytes()
    project.write("tree/model.onnx", copy.SerializeToString())
    (result,) = run_decoders(project, "ort-cpu", "--original=original.onnx", status=1)[0].values()
    assert result["outcome"] == "mismatch" and result["measures"]["divergence"]["max_kl"] > 0.01


@slow
def test_coarse_copy_does_not_get_the_random_cache_of_its_original(project):
    rounding = "sum = Add(x, y) half = Cast<to = 10>(sum) hidden = Cast<to = 1>(half)"
    copy = make_plain_decoder(200, {"hidden = Add(x, y)": rounding})
    project.write("original.onnx", make_plain_decoder().SerializeToString())
    project.write("tree/model.onnx", copy.SerializeToString())
    results, text = run_decoders(project, "ort-cpu", "--original=original.onnx", status=0)
    (result,) = results.values()
    assert "a long context" not in result["notes"]["coverage"]["modes"]
    assert "not covered: a long context" in text


@pytest.mark.longest
@pytest.mark.slow
def test_measure_gives_the_first_token_and_the_rate(project):
    write_decoders(project, "plain")
    delay = f"time.sleep({IS_LOGITS} * (0.01 if {PAST} else 0.06)) or y"
    configure_faulty_ort(project, mine={"output": delay})
    assert "tokens per second" in project("measure", "mine", "--cases=tree", status=0).text
    timing = project.read_results()["plain"]["timing"]
    assert timing["prompt_tokens"] == 17 and 0.06 <= timing["first_token"] < timing["median"]
    assert 1 / timing["median"] < timing["tokens_per_second"] <= 100
