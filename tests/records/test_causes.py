import pytest
from sample_records import make_record, make_result

from onnx_matrix.expectations.file import Condition
from onnx_matrix.expectations.update import update_expectations
from onnx_matrix.records.causes import compute_display_key, describe_cause
from onnx_matrix.reports.matrix import Matrix

OPS = ("Adam", "Celu", "Det")
# The forms of TVM, ONNX Runtime, OpenCV, OpenVINO and tract.
TEMPLATES = [
    "OpNotImplemented: The following operators are not supported for frontend ONNX: {}",
    "Could not find an implementation for {}(13) node with name ''",
    "error: in function 'setInput'\n> Unsupported operations:\n> \t{}\n>",
    "Failure:\nModel wasn't fully converted.\nSummary:\n-- No conversion rule found for: {}-13",
    'Translating node #2 "v2" Unimplemented({})\n\nCaused by:\n    It can not be a TypedOp.',
]


def make_refusals(template, **fields):
    return [
        make_result(f"node/test_{op}_{index}", "unsupported", template.format(op), op, **fields)
        for op in OPS
        for index in range(2)
    ]


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_cause_is_an_excerpt_of_the_message_of_all_its_cases(template):
    results = make_refusals(template, reason="Not supported: Adam, Celu, Det")
    messages = {result.case: " ".join(result.message.split()) for result in results}
    causes = Matrix([make_record("mine", results)]).causes
    assert len(causes) == len(OPS)
    for op, cause in zip(OPS, causes, strict=True):
        assert op in cause.text
        assert all(x in messages[case] for x in cause.text.split(" ... ") for case in cause.cases)


def test_new_expectations_quote_each_refusal():
    results = make_refusals(TEMPLATES[0])
    context = make_record("mine", results).header.run_context
    text = update_expectations("", results, context, Condition(), is_full_run=True).text
    assert [line for line in text.splitlines() if line.startswith("reason")] == [
        f'reason = "{TEMPLATES[0].format(op)}"' for op in OPS
    ]


def test_refusals_that_differ_only_in_the_node_share_a_key():
    first, second = (
        make_result("node/test_a", "unsupported", TEMPLATES[4].format("Abs").replace("2", number))
        for number in "37"
    )
    assert compute_display_key(first) == compute_display_key(second)


@pytest.mark.parametrize("outcome", ["unsupported", "error"])
@pytest.mark.parametrize(
    "prefix",
    [
        "\x1b[0;93m2027-01-04 20:14:25.98096{} [W:onnxruntime:, model.cc:290 Model] Old.\x1b[m\n",
        "\x1b[1;31m2027-01-04 20:14:22.17851{} [E:onnxruntime:, executor.cc:677 ExecuteKernel] ",
        "2027-01-04T20:14:2{}Z ",
        "E0104 20:14:22.17851{} ",
        "[20:14:2{}] ",
    ],
)
def test_description_has_no_colour_timestamp_or_warning(prefix, outcome):
    results = [
        make_result(f"node/test_{index}", outcome, f"{prefix.format(index)}No kernel.\x1b[m")
        for index in range(2)
    ]
    assert len(set(map(compute_display_key, results))) == 1
    assert describe_cause(results) == "No kernel."
