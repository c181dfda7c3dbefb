"""Stored inputs that hold only a tokenizer's output."""

import numpy as np
import pytest
from sample_decoders import REJECTS_EMPTY_CACHE, open_model, write_decoders, write_plain_decoder
from sample_models import make_model
from support import configure_faulty_ort

from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.oracles.exact import Reference

IDS = np.int64([[5, 6, 7], [0, 8, 9]])
LEFT_MASK, RIGHT_MASK = np.int64([[1, 1, 1], [0, 1, 1]]), np.int64([[1, 1, 1], [1, 1, 0]])
CACHE = np.ones((2, 1, 4, 16), np.float32)
MERGED = "merged/decoder_model_merged.onnx"


def read_prompt(project, name="plain/model.onnx", **arrays):
    """Return the data set that `arrays` give for the model `name`, and its exact outputs."""
    np.savez(path := project.directory / "prompt.npz", **arrays)
    with open_model(project, name, inputs=str(path)) as (case, content):
        return content.data_sets[0], Reference(case, content).compute_outputs()[0]


def test_padded_row_has_the_logits_of_its_tokens_alone(project):
    write_decoders(project, "plain", "fused")
    for name, mask in (("plain/model.onnx", LEFT_MASK), ("fused/model.onnx", RIGHT_MASK)):
        is_token = mask[1] == 1
        _, (padded, *_) = read_prompt(project, name, input_ids=IDS, attention_mask=mask)
        _, (alone, *_) = read_prompt(project, name, input_ids=IDS[1:, is_token])
        np.testing.assert_allclose(padded[1, is_token], alone[0], atol=1e-5)
        assert alone.any() and not padded[1, ~is_token].any()


def test_positions_continue_a_stored_cache(project):
    write_plain_decoder(project)
    data, _ = read_prompt(project, input_ids=IDS, past_key=CACHE, past_value=CACHE)
    assert data.inputs[1].shape == (2, 7) and data.inputs[2].tolist() == [[4, 5, 6]] * 2


def test_merged_decoder_needs_only_tokens_and_source(project):
    write_decoders(project, "merged")
    source = np.ones((2, 5, 16), np.float32)
    data, outputs = read_prompt(project, MERGED, input_ids=IDS, encoder_hidden_states=source)
    assert not data.inputs[-1] and outputs[-1].shape == (2, 1, 5, 16)


def test_model_without_a_cache_gets_positions_and_token_types(project):
    graph = """(int64[b, n] input_ids, int32[b, n] position_ids, int64[b, n] token_type_ids)
        => (int64[b, n] y) { y = Add(input_ids, token_type_ids) }"""
    project.write("tree/plain/model.onnx", make_model(graph).SerializeToString())
    data, _ = read_prompt(project, input_ids=IDS, attention_mask=np.ones_like(IDS))
    assert [x.tolist() for x in data.inputs[1:]] == [[[0, 1, 2]] * 2, [[0, 0, 0]] * 2]
    with pytest.raises(BrokenCaseError, match='"attention_mask" is no input'):
        read_prompt(project, input_ids=IDS, attention_mask=LEFT_MASK)


@pytest.mark.parametrize(
    ("name", "arrays", "message"),
    [
        ("fused/model.onnx", {"attention_mask": LEFT_MASK}, "only on the right"),
        ("plain/model.onnx", {"attention_mask": LEFT_MASK[:1]}, "its mask has the shape"),
        ("plain/model.onnx", {"input_ids": IDS[0]}, r"is int64\[3\], and the model declares"),
        ("plain/model.onnx", {"input_ids": IDS[:, :0]}, "has no tokens"),
        ("plain/model.onnx", {"input_ids": np.tile(IDS, 67)}, "only 200 positions"),
        ("plain/model.onnx", {"past_key": CACHE}, "It lacks .*past_value"),
        (MERGED, {}, "It lacks .*encoder_hidden_states"),
    ],
)
def test_unusable_prompt_is_invalid(project, name, arrays, message):
    write_decoders(project, name.partition("/")[0])
    with pytest.raises(BrokenCaseError, match=message):
        read_prompt(project, name, **{"input_ids": IDS} | arrays)


def test_empty_cache_that_the_model_rejects_is_no_fault_of_a_backend(project):
    write_plain_decoder(project, replacements=REJECTS_EMPTY_CACHE)
    with pytest.raises(BrokenCaseError, match="rejects an empty one"):
        read_prompt(project, input_ids=IDS)


@pytest.mark.slow
def test_tokenized_prompts_tell_a_correct_backend_from_a_faulty_one(project):
    write_decoders(project, "plain", "fused")
    configure_faulty_ort(project, gain={"output": "y * 1.001"})
    types = np.zeros_like(IDS)
    arrays = {"input_ids": IDS, "attention_mask": RIGHT_MASK, "token_type_ids": types}
    np.savez(project.directory / "prompt.npz", **arrays)
    text = project("run", "ort-cpu", "gain", "--cases=tree", "--inputs=prompt.npz", "-n1").text
    assert project.read_outcomes("ort-cpu") == {"plain": "pass", "fused": "pass"}
    assert project.read_outcomes("gain") == {"plain": "mismatch", "fused": "mismatch"}
    assert "a stored prompt, 3 tokens on an empty cache" in text
