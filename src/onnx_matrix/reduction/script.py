"""repro.py: one file that fails on the runtime that has a bug, and passes on a correct one."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from onnx_matrix.backends import machine
from onnx_matrix.backends.backend import ScriptParts
from onnx_matrix.cases.case import OutputRule
from onnx_matrix.cases.content import DataSet
from onnx_matrix.comparison.noise import Noise
from onnx_matrix.comparison.outputs import choose_rule
from onnx_matrix.comparison.tolerance import Tolerance, is_inexact
from onnx_matrix.protocol.model_backend import get_required_inputs
from onnx_matrix.records.result import Outcome
from onnx_matrix.reduction.bug import Bug
from onnx_matrix.reduction.harness import make_harness, read_package_files
from onnx_matrix.reduction.literals import FUNCTIONS, LiteralWriter, format_call

_TEMPLATE = '''\
"""Reproduces a bug: it exits 0 if the runtime is correct. It needs the runtime, onnx and numpy."""

{imports}
from math import inf, nan

{variable_check}VARIABLES = {variables}
if any(os.environ.get(name) != value for name, value in VARIABLES.items()):
    # The C library reads some of these only when a process starts.
    os.execve(sys.executable, [sys.executable, *sys.argv], {{**os.environ, **VARIABLES}})

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

{functions}


{directory_code}

model = {model}
onnx.save(model, "model.onnx")
# For each call: the inputs, and each output's name, expected value and tolerance.
DATA_SETS = {data_sets}

{prepare}
for feeds, expectations in DATA_SETS{repetition}:
{run}
    assert len(outputs) == len(expectations), "The number of outputs is wrong"
    for actual, expectation in zip(outputs, expectations):
        check_output(actual, **expectation)
'''
_CHECK_FUNCTION = """
def check_output(actual, name, expected, rtol=0, atol=0):
    if expected is None:
        assert actual is None, f"The optional {name} must be empty"
        return
    if isinstance(expected, (list, dict)):
        assert len(actual) == len(expected), f"The length of {name} is wrong"
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            item_atol = atol[key] if isinstance(atol, (list, dict)) else atol
            check_output(actual[key], f"{name}[{key}]", expected[key], rtol, item_atol)
        return
    print(f"{name}: actual\\n{actual}\\nexpected\\n{expected}")
    if isinstance(actual, (float, int)):  # A value of a map.
        actual = np.asarray(expected).dtype.type(actual)
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.dtype.kind == "U":
        actual = actual.astype(object)
    assert actual.dtype == expected.dtype, f"The type of {name} is wrong: {actual.dtype}"
    assert actual.shape == expected.shape, f"The shape of {name} is wrong: {actual.shape}"
    if callable(atol):
        is_close = atol(actual, expected).worst <= 1
    elif "float" in expected.dtype.name or expected.dtype.kind == "c":
        wide = complex if expected.dtype.kind == "c" else float
        finite_atol = np.where(np.isinf(atol), 0, atol)
        is_close = np.isclose(actual.astype(wide), expected.astype(wide), rtol, finite_atol, True)
        is_close = is_close | np.isinf(atol)
    elif np.any(atol) and expected.dtype != object:
        is_close = abs(actual.astype(float) - expected.astype(float)) <= atol
    else:
        is_close = (actual == expected) | np.isinf(atol)
    assert np.all(is_close), f"Not equal to tolerance: {name}"
"""
_DIRECTORY_CODE = """
working_directory = tempfile.TemporaryDirectory()
os.chdir(working_directory.name)
"""
_UNPACKING_CODE = """
for path, content in FILES.items():
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(content)
sys.path.insert(0, os.getcwd())
"""
_RULE_MODULES = [f"comparison/{name}.py" for name in ("rule", "tolerance", "noise")]
_NOISE_IMPORT = "from harness.comparison.noise import Noise"
_PUBLIC_VALUES = ("", "0", "1", "true", "false")  # Any other value of a variable may be a secret.


class Script(NamedTuple):
    """The text of repro.py, and what a report says about it."""

    text: str
    files: dict[str, bytes]  # The values that are too large for `text`, by relative path.
    reads_files: bool
    detects_failure: bool  # False if its check accepts the outputs that the bug's last run gave.


def make_script(bug: Bug) -> Script:
    """Return repro.py for `bug`. It uses the backend's `script`, or else embeds the adapter."""
    writer, model, data_sets = LiteralWriter(), bug.model, bug.content.data_sets
    run_count = bug.case.count_runs(len(data_sets))
    prepare_code, run_code, embedded_files = _make_runtime_code(bug, len(data_sets) * run_count)
    if bug.result.outcome is Outcome.TIMEOUT:
        timeout = math.ceil(bug.result.seconds) or bug.backend.get_timeout()
        prepare_code = f"faulthandler.dump_traceback_later({timeout}, exit=True)\n{prepare_code}"
    ratios = list(_measure_errors(bug))
    # A wrong gain or bias may be below the limit of every element, and then needs the statistics.
    needs_statistics = all(x <= 1 for x, _ in ratios) and any(x > 1 for _, x in ratios)
    model_code = writer.format_model(model, "model.onnx")
    data_code = format_call(
        "[", (_format_data_set(writer, bug, data, needs_statistics) for data in data_sets), "]"
    )
    reads_files = "read_bytes" in writer.function_names
    directory_lines = [
        *["SCRIPT_DIRECTORY = os.path.dirname(os.path.abspath(__file__))"] * reads_files,
        *["START_DIRECTORY = os.getcwd()"] * bool(embedded_files),
        _DIRECTORY_CODE.strip(),
    ]
    if embedded_files := embedded_files | read_package_files(_RULE_MODULES * needs_statistics):
        directory_lines += [_format_files(embedded_files), _UNPACKING_CODE.strip()]
    modules = ["os", "sys", "tempfile"]
    modules += ["base64", "zlib"] * ("decode_bytes" in writer.function_names)
    modules += ["faulthandler"] * (bug.result.outcome is Outcome.TIMEOUT)
    functions = [*(FUNCTIONS[name] for name in sorted(writer.function_names)), _CHECK_FUNCTION]
    text = _TEMPLATE.format(
        imports="\n".join(f"import {name}" for name in sorted(modules)),
        **_format_variables(bug),
        functions="\n".join(functions).rstrip(),
        directory_code="\n".join([*directory_lines, *[_NOISE_IMPORT] * needs_statistics]),
        model=model_code,
        data_sets=data_code,
        prepare=prepare_code,
        repetition=f" * {run_count}" * (run_count > 1),
        run=textwrap.indent(run_code, "    "),
    )
    is_detected = not bug.result.differences or any(worst > 1 for _, worst in ratios)
    return Script(text, writer.files, reads_files, is_detected)


def _make_runtime_code(bug: Bug, call_count: int) -> tuple[str, str, dict[str, bytes]]:
    """Return the code that prepares the model, the code of one call, and the files they import."""
    backend, data_sets, script = bug.backend, bug.content.data_sets, bug.backend.script
    values = [
        x for data in data_sets for x in (*_get_feeds(bug, data).values(), *(data.outputs or ()))
    ]
    has_small_types = any(
        isinstance(x, np.ndarray) and x.dtype.type.__module__ != "numpy" for x in values
    )
    if script and bug.options == backend.options:  # A script ignores the options of a rule.
        if isinstance(script, str) and call_count == 1:
            return "", script.strip(), {}
        if isinstance(script, ScriptParts):
            run_code = script.run_small_types if has_small_types else script.run
            is_raw = all(isinstance(x, np.ndarray) and x.dtype != object for x in values)
            if run_code and (is_raw or not has_small_types):
                return script.prepare.strip(), run_code.strip(), {}
    inputs = "feeds" if data_sets[0].overrides else "list(feeds.values())"
    return make_harness(replace(backend, options=bug.options), bug.case.id, inputs)


def _format_variables(bug: Bug) -> dict[str, str]:
    """Return the template's fields for the environment variables with which `bug` occurs."""
    public = {key: text for key, text in bug.backend.env.items() if text in _PUBLIC_VALUES}
    variables = machine.MEMORY_POISONING_VARIABLES | {
        "ORT_DISABLE_TELEMETRY": "1",
        "CI": "true",
        "OMP_NUM_THREADS": str(bug.result.threads or 1),
        **public,
    }
    check = ""
    if required_names := sorted(bug.backend.env.keys() - public.keys()):
        check = (
            f"if unset := [name for name in {required_names!r} if name not in os.environ]:\n"
            "    sys.exit(f\"Set these as the backend's `env` has them: {', '.join(unset)}\")\n"
        )
    return {"variables": LiteralWriter().format_value(variables), "variable_check": check}


def _format_files(files: dict[str, bytes]) -> str:
    """Return the statement that sets FILES to `files`, with a literal for each of their lines."""
    items = (
        format_call(f"{name!r}: (", ["\n".join(map(repr, lines or [b""]))], ")").replace(
            ",\n)", "\n)"
        )
        for name, content in files.items()
        for lines in [content.splitlines(keepends=True)]
    )
    return f"FILES = {format_call('{', items, '}')}"


def _get_feeds(bug: Bug, data: DataSet) -> dict[str, Any]:
    """Return the inputs of `data` by name."""
    names = (info.name for info in get_required_inputs(bug.model.graph))
    return data.overrides or dict(zip(names, data.inputs, strict=True))


def _list_rules(bug: Bug, data: DataSet) -> list[tuple[str, Any, Any]]:
    """Return the name, the expected value and the rule or rules of each output of `data`.

    An output that has no single right value has no limit, unless it is the one that is wrong.
    """
    case, names = bug.case, bug.content.output_names
    wrong_names, rules = {item.output for item in bug.result.differences}, []
    for index, (name, expected) in enumerate(zip(names, data.outputs or (), strict=False)):
        noise, settings = data.noise and data.noise[index], case.outputs.get(name, OutputRule())
        is_open = index in data.allowed or settings.is_unordered or settings.overrides.ignore
        rule = choose_rule(case, name, expected, noise, len(bug.content.data_sets) * len(names))
        is_checked = name in wrong_names or not (is_open or settings.overrides.mask)
        rules.append((name, expected, rule if is_checked else None))
    return rules


def _measure_errors(bug: Bug) -> Iterator[tuple[float, float]]:
    """Yield the largest tolerance ratio of an element, and of anything, in each actual tensor."""
    for data, outputs in zip(bug.content.data_sets, bug.actual_outputs or (), strict=False):
        for (_, expected, rule), actual in zip(_list_rules(bug, data), outputs, strict=False):
            if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)):
                yield math.inf, math.inf  # The comparison's own verdict stands.
            elif (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
                yield math.inf, math.inf
            elif rule:
                ratios = rule.measure_errors(actual, expected)
                yield float(ratios.elements.max(initial=0)), ratios.worst


def _format_data_set(writer: LiteralWriter, bug: Bug, data: DataSet, needs_statistics: bool) -> str:
    """Return an item of DATA_SETS: the inputs of `data`, and the arguments of each check."""
    checks = []
    for name, expected, rule in _list_rules(bug, data):
        arguments = [f"name={name!r}", f"expected={writer.format_value(expected)}"]
        if needs_statistics and isinstance(rule, Noise):
            fields = rule._replace(ties=None, size_range=None)._asdict().items()
            items = (f"{key}={writer.format_value(x)}" for key, x in fields if x is not None)
            arguments.append(f"atol={format_call('Noise(', items, ')')}.measure_errors")
        else:
            limits = _compute_limits(rule, expected).items()
            arguments += [f"{key}={writer.format_value(x)}" for key, x in limits]
        checks.append(format_call("dict(", arguments, ")"))
    feeds = writer.format_value(_get_feeds(bug, data))
    return format_call("(", [feeds, format_call("[", checks, "]")], ")")


def _compute_limits(rule: Any, expected: Any) -> dict[str, Any]:
    """Return the `rtol` and `atol` with which each element of `expected` meets `rule`, if not 0."""
    if rule is None:
        return {"atol": math.inf}
    if isinstance(rule, Tolerance):
        sample = expected
        while isinstance(sample, list | dict) and sample:
            sample = next(iter(sample.values() if isinstance(sample, dict) else sample))
        if not is_inexact(sample := np.asarray(sample)):
            return {}
        return {key: x for key, x in rule.adjust_to_type(sample.dtype.name)._asdict().items() if x}
    if isinstance(rule, list):
        pairs = zip(rule, expected, strict=True)
        return {"atol": [_compute_limits(*pair).get("atol", 0) for pair in pairs]}
    if isinstance(rule, dict):
        return {
            "atol": {k: _compute_limits(x, expected[k]).get("atol", 0) for k, x in rule.items()}
        }
    if rule.deviations is None:
        return {}
    limits = rule.compute_mismatch_limits()
    if isinstance(expected, np.ndarray) and limits.shape == expected.shape:
        return {"atol": np.nextafter(limits.astype(np.float32), np.inf) * (limits > 0)}
    return {"atol": float(limits.max(initial=0))}  # Maps are compared as one matrix.
