"""The bug report that `reduce` and `fuzz` write: an ordinary case, repro.py and report.md."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace
from packaging.utils import canonicalize_name

from onnx_matrix.cases.graphs import iterate_nodes, iterate_subgraphs
from onnx_matrix.comparison.tensors import describe_value
from onnx_matrix.protocol.data_files import write_case
from onnx_matrix.protocol.model_backend import get_required_inputs
from onnx_matrix.records.result import Outcome, Result
from onnx_matrix.reduction.bug import Bug
from onnx_matrix.reduction.realism import describe_realism
from onnx_matrix.reduction.release_section import REPORT_FILE, format_untried_releases
from onnx_matrix.reduction.script import Script, make_script
from onnx_matrix.reports import markdown, messages

_MAX_PRINTED_ELEMENTS = 64


def write_bug_report(directory: Path, bug: Bug) -> None:
    """Write the case of `bug`, repro.py and report.md to `directory`."""
    data_sets = [(data.overrides or data.inputs, data.outputs) for data in bug.content.data_sets]
    write_case(directory, bug.model, data_sets, bug.case.settings)
    if bug.transformed_model:
        (directory / "transformed.onnx").write_bytes(bug.transformed_model)
    script = make_script(bug)
    for name, content in {"repro.py": script.text.encode(), **script.files}.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content)
    (directory / REPORT_FILE).write_text(_format_report(bug, script), encoding="utf-8")


def describe_optimizer_bisection(bug: Bug) -> str:
    """Return sentences on the optimisation level, optimiser and rewrite that cause `bug`, or ""."""
    levels, optimizer, lossy = bug.bisection
    failing_levels = [name for name, outcome in levels.items() if outcome is bug.result.outcome]
    sentences = [
        optimizer and f"The optimiser that causes it is {optimizer}.",
        lossy.description
        and (
            f"This is lossy by design: {lossy.description}."
            if lossy.is_within_bound
            else f"It goes away without the rewrite in which {lossy.description}, but no "
            "quantization step explains the error, so it is a bug."
        ),
    ]
    if failing_levels:
        lowest_level, outcome = next(iter(levels.items()))
        change = "goes away" if outcome is Outcome.PASS else f"becomes {outcome}"
        sentences.insert(
            0,
            "It fails with optimisation off too."
            if (level := failing_levels[0]) == lowest_level
            else f'It {change} with optimisation off, and appears at the level "{level}".',
        )
    return " ".join(filter(None, sentences))


def _format_report(bug: Bug, script: Script) -> str:
    """Return the content of report.md."""
    model = bug.model
    ops = ", ".join(node.op_type for node in list(iterate_nodes(model.graph.node))[:6])
    notes = messages.format_result_notes(sanitize_result(bug.result))
    parts = [
        f"# {markdown.escape_text(f'{bug.backend.name}: {bug.result.outcome} in {ops}')}",
        markdown.escape_text(f"{bug.origin} {describe_optimizer_bisection(bug)}"),
        "## What happens",
        markdown.format_code_block("\n".join(notes)),
        _describe_script(script),
        "## At realistic sizes and values",
        "\n".join(f"- {markdown.escape_text(text)}" for text in describe_realism(bug.realism)),
        format_untried_releases(bug.backend, bug.baseline_name),
        "## The graph",
        markdown.format_code_block(_format_graph(model)),
    ]
    if bug.transformed_model:
        transformed = onnx.load_model_from_string(bug.transformed_model)
        parts += ["## After the transform", markdown.format_code_block(_format_graph(transformed))]
    parts += [
        "## The values",
        markdown.format_code_block(_format_values(bug, model)),
        "## Versions",
        _format_versions(bug),
    ]
    return "\n\n".join(parts) + "\n"


def _describe_script(script: Script) -> str:
    """Return a paragraph on what repro.py does and needs."""
    return " ".join(
        [
            "`python repro.py` prints the actual and the expected outputs, and exits 0 on a",
            "correct runtime. It needs the runtime, onnx and numpy,",
            "and the files beside it." if script.reads_files else "and no other file.",
            *["Its check passed on the outputs below, so it may not show the failure."]
            * (not script.detects_failure),
        ]
    )


def _format_versions(bug: Bug) -> str:
    """Return a Markdown table of the packages, platform and settings with which `bug` occurs."""
    backend, environment = bug.backend, bug.environment
    package_names = (
        canonicalize_name(re.split(r"[^\w.-]", requirement)[0])
        for requirement in (backend.package, *backend.requirements)
    )
    versions = {
        **{
            name: environment.packages[name]
            for name in (*package_names, "onnx", "numpy")
            if name in environment.packages
        },
        "Python": environment.python,
        "platform": f"{environment.system} {environment.machine}",
        "processor": environment.processor,
        "device": backend.device,
        **environment.details,
        **({"options": json.dumps(backend.public_options)} if backend.options else {}),
        **({"variables that were set": ", ".join(backend.env)} if backend.env else {}),
        **({"threads": str(bug.result.threads)} if bug.result.threads else {}),
    }
    return markdown.format_table(
        [["", "version"], *([key, _strip_local_paths(value)] for key, value in versions.items())]
    )


def sanitize_result(result: Result) -> Result:
    """Return `result` without local paths and traceback frames, which are the adapter's."""
    output = re.sub(r'(?m)^ *File ".*\n?(    .*\n?)*', "", result.output)
    message, output = map(_strip_local_paths, (result.message, output))
    return replace(result, message=message, output=output, surprise=False)


def _strip_local_paths(text: str) -> str:
    """Return `text` with each absolute path on the local file system replaced by its file name.

    Other paths remain: one in the runtime's source tree is useful to its maintainers.
    """

    def strip_path(match: re.Match[str]) -> str:
        path = Path(match[0])
        return path.name if len(path.parts) > 2 and Path(*path.parts[:3]).exists() else match[0]

    return re.sub(r"(?<![\w./])(?:/[\w.@+-]+){2,}", strip_path, text)


def _format_value(value: Any) -> str:
    """Return `value` as text, abbreviated if large. A dtype that numpy lacks is converted first."""
    if isinstance(value, np.ndarray) and value.dtype.type.__module__ != "numpy":
        value = value.astype(np.float32 if "float" in value.dtype.name else np.int8)
    with np.printoptions(threshold=_MAX_PRINTED_ELEMENTS):
        return str(value)


def _format_graph(model: onnx.ModelProto) -> str:
    """Return `model` in ONNX's text syntax, without initializers and long tensor literals.

    onnx prints the raw bits of the types that C lacks, so `_format_values` shows the constants.
    """
    model = copy.deepcopy(model)
    model.graph.ClearField("initializer")
    return re.sub(r"\{[-\w.,+ ]{400,}\}", "{...}", onnx.printer.to_text(model))


def _format_values(bug: Bug, model: onnx.ModelProto) -> str:
    """Return the constants, inputs, and actual and expected outputs of the failing data set."""
    graph, nodes = model.graph, list(iterate_nodes(model.graph.node))
    data_set_index = bug.result.differences[0].data_set if bug.result.differences else -1
    data_set = bug.content.data_sets[data_set_index]
    graphs = [graph, *(body for node in nodes for body in iterate_subgraphs(node))]
    tensors = [
        *((tensor.name, tensor) for parent in graphs for tensor in parent.initializer),
        *(
            (node.output[0], attribute.t)
            for node in nodes
            for attribute in node.attribute
            if attribute.HasField("t")
        ),
    ]
    inputs = data_set.overrides or dict(
        zip((x.name for x in get_required_inputs(graph)), data_set.inputs, strict=True)
    )
    rows = [("constant", name, onnx.numpy_helper.to_array(tensor)) for name, tensor in tensors]
    rows += [("input", name, value) for name, value in inputs.items()]
    actual_outputs = bug.actual_outputs[data_set_index] if bug.actual_outputs else []
    for index, (output, expected) in enumerate(
        zip(graph.output, data_set.outputs or (), strict=False)
    ):
        rows += [("actual", output.name, actual) for actual in actual_outputs[index : index + 1]]
        rows.append(("expected", output.name, expected))
    return bug.backend.secrets.redact(
        "\n\n".join(
            f"{label} {name}, {describe_value(value)} =\n{_format_value(value)}"
            for label, name, value in rows
        )
    )
