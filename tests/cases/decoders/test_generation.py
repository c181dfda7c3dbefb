"""The calls that are generated for a decoder."""

import numpy as np
import pytest
from sample_decoders import (
    REJECTS_EMPTY_CACHE,
    VOCABULARY_SIZE,
    make_encoder,
    open_model,
    write_decoders,
    write_json,
    write_plain_decoder,
)

from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.oracles.exact import Reference
from onnx_matrix.oracles.inputs import save_inputs

ROUNDS_TO_FLOAT16 = {"hidden = Add(x, y)": "half = Cast<to = 10>(y) hidden = Cast<to = 1>(half)"}
SYMBOLIC_HEAD = {"past, 16]": "past, head]", "total, 16]": "total, head]"}


def select_mode(content, mode):
    return [data for data in content.data_sets if data.call.mode == mode]


def list_omissions(case):
    return [omission.subject for omission in case.notes.coverage.omissions]


def test_calls_cover_the_vocabulary_and_late_positions(project):
    write_plain_decoder(project)
    with open_model(project) as (case, content):
        assert case.notes.coverage.ranges == {"input_ids": (0, VOCABULARY_SIZE - 1)}
        assert max(data.inputs[2].max() for data in content.data_sets) == 199
        assert max(len(data.inputs[0]) for data in content.data_sets) > 64
        assert not list_omissions(case)
        for data in content.data_sets:
            ids, mask, _, past, _ = data.inputs
            assert mask.shape == (len(ids), past.shape[2] + ids.shape[1])


def test_padding_is_on_the_left_unless_the_kernel_takes_lengths(project):
    write_decoders(project, "plain", "fused")
    with open_model(project) as (_, content):
        _, mask, positions, *_ = select_mode(content, "a padded batch")[0].inputs
        assert mask[1].tolist() == [0] * 4 + [1] * 5 and positions[1, 4:].tolist() == [*range(5)]
    with open_model(project, "fused/model.onnx") as (_, content):
        step = select_mode(content, "a padded batch")[1]
        assert step.inputs[1][1].tolist() == [1] * 5 + [0] * 4 + [1]
        assert step.call.get_mask(1)[1].tolist() == [True] * 6 + [False] * 4


def test_steps_of_generation_have_the_top_tokens(project):
    write_plain_decoder(project)
    with open_model(project) as (case, content):
        data_sets = select_mode(content, "generation")
        outputs = Reference(case, content._replace(data_sets=data_sets)).compute_outputs()
    top_tokens = [logits[0, -1].argmax() for logits, *_ in outputs]
    assert [data.inputs[0].item() for data in data_sets[1:]] == top_tokens[:-1]


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("config.json", {"n_embd": 32, "n_head": 2}),
        ("genai_config.json", {"model": {"decoder": {"head_size": 16}}}),
    ],
)
def test_head_size_comes_from_the_configuration(project, name, table):
    write_plain_decoder(project, replacements=SYMBOLIC_HEAD)
    with pytest.raises(BrokenCaseError, match="--shape head=SIZE"), open_model(project):
        pass
    write_json(project, f"tree/plain/{name}", **table)
    with open_model(project) as (_, content):
        assert content.data_sets[0].inputs[3].shape == (1, 1, 0, 16)
    project.write(f"tree/plain/{name}", "{")
    with pytest.raises(BrokenCaseError, match=f"{name} is not valid JSON"), open_model(project):
        pass


def test_outputs_with_arbitrary_names_are_matched_to_the_cache(project):
    write_plain_decoder(project, replacements={"present_key": "cat_1", "present_value": "cat_2"})
    with open_model(project) as (_, content):
        assert content.data_sets[1].call.links == ((3, 4), ((1, 3), (2, 4)))


@pytest.mark.parametrize(
    ("arguments", "options", "omission"),
    [
        ([40], {}, "positions past 40"),
        ([200, {"batch": "1"}], {}, "a batch of other than 1"),
        ([200, {"new": "1"}], {}, "prompts"),
        ([200, {"position_ids": "offset"}], {}, 'its input "offset" is unknown'),
        ([200, REJECTS_EMPTY_CACHE], {}, "an empty cache"),
        ([200, ROUNDS_TO_FLOAT16], {}, "a long context"),
        ([], {"shapes": {"past": (3,)}}, "a decoder's prompts and steps"),
    ],
)
def test_modes_that_a_model_lacks_are_named(project, arguments, options, omission):
    write_plain_decoder(project, *arguments)
    with open_model(project, **options) as (case, content):
        assert any(omission in subject for subject in list_omissions(case))
        assert Reference(case, content).compute_outputs()  # The other calls are valid.


def test_requested_length_and_tokens_are_used(project):
    write_plain_decoder(project)
    with open_model(project, shapes={"new": (30,)}, ranges={"input_ids": (5, 9)}) as (
        case,
        content,
    ):
        assert content.data_sets[0].inputs[0].shape == (1, 30)
        assert case.notes.coverage.ranges == {"input_ids": (5, 9)}


def test_source_is_the_output_of_the_encoder(project):
    write_decoders(project, "merged")
    with open_model(project, "merged/decoder_model_merged.onnx") as (case, content):
        prompt, step = content.data_sets[:2]
        assert prompt.inputs[3].shape == (1, 11, 16) and np.abs(prompt.inputs[3]).max() <= 1
        assert not prompt.inputs[-1] and step.inputs[-1] and not list_omissions(case)
    (project.directory / "tree/merged/encoder_model.onnx").unlink()
    with open_model(project, "merged/decoder_model_merged.onnx") as (case, _):
        assert "its encoder's output" in list_omissions(case)[0]


def test_expensive_encoder_runs_one_row(project):
    write_decoders(project, "merged")
    project.write("tree/merged/encoder_model.onnx", make_encoder(40_000).SerializeToString())
    with open_model(project, "merged/encoder_model.onnx") as (case, content):
        assert [len(data.inputs[0]) for data in content.data_sets] == [1]
        assert "batch=2" in list_omissions(case)


def test_saved_calls_are_read_back_and_validated(project):
    write_decoders(project, "plain")
    with open_model(project) as (_, content):
        directory = save_inputs(content, project.directory)
    with open_model(project, inputs=str(directory)) as (_, replayed):
        assert [x.call.label for x in replayed.data_sets] == [
            x.call.label for x in content.data_sets
        ]
    path = directory / "calls.json"
    path.write_text(path.read_text().replace("[1,3]", "[9,3]"))
    with (
        pytest.raises(BrokenCaseError, match="does not fit"),
        open_model(project, inputs=str(directory)),
    ):
        pass


@pytest.mark.parametrize(("length", "step_count"), [(198, 2), (200, 0)])
def test_requested_prompt_is_never_shortened(project, length, step_count):
    write_plain_decoder(project)
    with open_model(project, shapes={"new": (length,)}) as (_, content):
        lengths = [data.call.length for data in select_mode(content, "generation")]
        assert lengths == [length, *[1] * step_count]


def test_requested_prompt_beyond_the_positions_is_invalid(project):
    write_plain_decoder(project)
    with (
        pytest.raises(BrokenCaseError, match="only 200 positions"),
        open_model(project, shapes={"new": (201,)}),
    ):
        pass


def test_stored_single_calls_do_not_cover_steps(project):
    write_plain_decoder(project)
    with open_model(project) as (_, content):
        np.savez(project.directory / "prompt.npz", *content.data_sets[0].inputs)
    with open_model(project, inputs=str(project.directory / "prompt.npz")) as (case, _):
        assert list_omissions(case) == [
            "steps on its own cache (stored inputs run as single calls)"
        ]


def test_exported_case_keeps_its_calls_and_its_labels(project):
    write_plain_decoder(project)
    with open_model(project) as (_, content):
        calls, inputs = [data.call for data in content.data_sets], content.data_sets[0].inputs
    np.savez(project.directory / "prompt.npz", *inputs, labels=inputs[0])
    project("export", "calls", "--cases=tree", status=0)
    with open_model(project, inputs=str(project.directory / "calls/plain")) as (_, content):
        assert [data.call.label for data in content.data_sets] == [call.label for call in calls]
    project("export", "labels", "--cases=tree", "--inputs=prompt.npz", status=0)
    with open_model(project, inputs=str(project.directory / "labels/plain")) as (_, content):
        np.testing.assert_array_equal(content.data_sets[0].labels[""], inputs[0])
