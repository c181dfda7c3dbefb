"""Crash signatures tell another crash of a case from the same one."""

import tomllib

import pytest
import tomlkit
from sample_records import make_result
from support import select_node_cases

from onnx_matrix.expectations.file import Condition, parse_expectations
from onnx_matrix.expectations.update import update_expectations
from onnx_matrix.expectations.verdict import Expectations, apply_expectation
from onnx_matrix.records.changes import ChangeKind, classify_change
from onnx_matrix.records.crashes import compute_crash_signature
from onnx_matrix.records.record import RunContext
from onnx_matrix.records.result import Outcome

RUST_PANIC = """\
thread '<unnamed>' (812) panicked at core/src/ops/array/gather_nd.rs:41:9:
assertion failed: index < dim
thread '<unnamed>' (812) panicked at library/core/src/panicking.rs:225:5:
panic in a function that cannot unwind
thread caused non-unwinding panic. aborting."""
LLVM_TRACE = """\
 #0 0x00007f1bded747fb llvm::sys::PrintStackTrace(llvm::raw_ostream&, int) Signals.cpp:0:0
 #1 0x00007f1bded75200 SignalHandler(int, siginfo_t*, void*) Signals.cpp:0:0
 #2 0x00007f1bd9e5a050 (/lib/x86_64-linux-gnu/libc.so.6+0x3c050)
 #3 0x00007f1bdedf0717 mlir::Type::getContext() const Types.cpp:0:0
 #4 0x00007f1bdedf0800 main"""
PYTHON_TRACE = """\
Fatal Python error: Aborted

Current thread 0x00007f9cca146040 (most recent call first):
  File "/opt/env/singa/singa_wrap.py", line 1282 in ConcatOn"""
CRASHING_ADAPTER = """
import ctypes, os, signal
from types import SimpleNamespace
from onnx.reference import ReferenceEvaluator

def is_fork_safe(device, **options):
    return True

def prepare(model, device, crash):
    evaluator = ReferenceEvaluator(model)
    def run(inputs):
        if model.graph.name == "test_abs":
            exec(crash)
        return evaluator.run(None, dict(zip(evaluator.input_names, inputs)))
    return SimpleNamespace(run=run)
"""


def make_crash(*signatures, **fields):
    return make_result("node/a", "crash", crashes=signatures, **fields)


@pytest.mark.parametrize(
    ("signal", "output", "expected"),
    [
        ("SIGFPE", "loading", "SIGFPE"),
        ("SIGBUS", "", "SIGSEGV"),
        ("SIGKILL", "loading", "out of memory"),
        ("SIGABRT", "munmap_chunk(): invalid pointer", "heap corruption"),
        ("SIGABRT", "corrupted size vs. prev_size", "heap corruption"),
        ("SIGABRT", "malloc(): unaligned tcache chunk detected", "heap corruption"),
        ("SIGABRT", "/build/1.2/conv.cc:17 bad rank 5", "SIGABRT: conv.cc bad rank N"),
        ("SIGABRT", "/home/Jane Doe/src/a.cc: n / 2 is odd", "SIGABRT: a.cc: n / N is odd"),
        ("SIGABRT", "[2027-01-09T02:40:41.1Z] no kernel", "SIGABRT: no kernel"),
        ("SIGABRT", "Sat Jan  9 02:40:42 no kernel", "SIGABRT: no kernel"),
        ("SIGABRT", "cannot map /tmp/tmp73wir6t9.bin", "SIGABRT: cannot map tmp.bin"),
        ("SIGABRT", "0x1f ab12cd3 c6a84a53-dd90-41a3-a300-4b48329c2801 f16", "SIGABRT: N N N f16"),
        ("SIGABRT", "bad axis\nAborted (core dumped)", "SIGABRT: bad axis"),
        ("SIGABRT", "bad axis\n./run.sh: line 2: 18510 Aborted   ./rt", "SIGABRT: bad axis"),
        ("SIGABRT", "bad axis\n\n  at conv()\n  at main()", "SIGABRT: bad axis"),
        ("SIGILL", "Check failed: rank", "SIGILL: Check failed: rank"),
        ("SIGABRT", "UserWarning: deprecated", "SIGABRT"),
        ("SIGABRT", "terminate called after 'E'\n  what():  empty", "SIGABRT: what(): empty"),
        ("SIGABRT", RUST_PANIC, "SIGABRT: panicked at gather_nd.rs: assertion failed: index < dim"),
        ("SIGSEGV", LLVM_TRACE, "SIGSEGV: in mlir::Type::getContext"),
        ("SIGABRT", PYTHON_TRACE, "SIGABRT: singa_wrap.py in ConcatOn"),
        ("SIGABRT", f"F0109 01:44:00.1  77 a.cc:9] no 3D\n{PYTHON_TRACE}", "SIGABRT: no ND"),
    ],
)
def test_signature_has_the_cause_and_nothing_of_the_build(signal, output, expected):
    assert compute_crash_signature("run", signal, "", output) == f"run: {expected}"


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (["run: SIGSEGV"], ["run: SIGSEGV"], None),
        (["run: SIGSEGV"], ["run: heap corruption"], None),
        (["prepare: out of memory"], ["run: out of memory"], None),
        (["run: SIGFPE"], ["run: SIGILL", "run: SIGFPE"], None),
        (["run: SIGSEGV"], ["run: SIGFPE"], ChangeKind.WORSE),
        (["run: SIGSEGV"], ["run: SIGABRT"], ChangeKind.WORSE),
        (["run: SIGFPE"], ["prepare: SIGFPE"], ChangeKind.WORSE),
        (["run: SIGABRT: bad axis"], ["run: SIGABRT: bad rank"], ChangeKind.WORSE),
        (["run: SIGFPE: in f"], ["run: SIGFPE: in g"], ChangeKind.WORSE),
        (["run: exit status 1"], ["run: exit status 2"], ChangeKind.WORSE),
        (["run: SIGSEGV"], ["prepare: SIGSEGV"], ChangeKind.UNCLEAR),
        (["run: SIGSEGV: in f"], ["run: SIGSEGV: in g"], ChangeKind.UNCLEAR),
        (["run: heap corruption"], ["run: SIGILL"], ChangeKind.UNCLEAR),
        (["run: SIGFPE: in f"], ["run: SIGFPE"], ChangeKind.UNCLEAR),
        (["run: SIGSEGV", "run: SIGILL"], ["run: SIGFPE"], ChangeKind.UNCLEAR),
        (["run: SIGFPE"], ["run: SIGSEGV", "run: SIGILL"], ChangeKind.UNCLEAR),
    ],
)
def test_other_crash_is_new_unless_one_cause_may_explain_both(before, after, expected):
    assert classify_change(make_crash(*before), make_crash(*after)) is expected


def test_record_without_signatures_is_compared_by_its_signal_and_output():
    old = make_crash(signal="SIGABRT", output="bad axis 3")
    assert classify_change(old, make_crash("run: SIGABRT: bad axis N")) is None
    assert classify_change(old, make_crash("run: SIGABRT: bad rank")) is ChangeKind.WORSE
    truncated = make_crash(signal="SIGABRT", output="frame\n" * 333 + "aborting.")
    assert classify_change(truncated, make_crash("run: SIGABRT: bad rank")) is ChangeKind.UNCLEAR


def test_update_pins_each_crash_and_keeps_the_pin_of_an_error():
    text = """format = 1
[[expect]]
outcome = ["error", "crash"]
reason = "It reads freed memory."
cases = ["node/a"]
pins = [{ case = "node/a", pin = "error" }]
"""
    context = RunContext("1.0", "1.20.0", "x86_64", "Linux")

    def apply_text(result):
        expectations = Expectations(parse_expectations(tomllib.loads(text), "a"), context)
        return apply_expectation(result, expectations.find_entry(result.partial_case))

    for crash in (make_crash("run: SIGSEGV"), make_crash("prepare: SIGSEGV")):
        assert apply_text(crash).unpinned and not apply_text(crash).surprise
        text = update_expectations(text, [crash], context, Condition(), False).text
        assert not apply_text(crash).unpinned and "untriaged" not in text
        assert update_expectations(text, [crash], context, Condition(), False).text == text
    assert apply_text(make_crash("run: SIGFPE")).surprise
    assert not apply_text(make_result("node/a", Outcome.ERROR, pin="error 01234567")).surprise


@pytest.mark.slow
def test_output_of_an_earlier_stage_is_not_in_the_signature(project):
    project.write(
        "banner.py",
        "import os, types\n"
        "def prepare(model, device):\n"
        "    print('Check failed: has_cache, so compiling')\n"
        "    return types.SimpleNamespace(run=lambda inputs: os.abort())\n",
    )
    project("run", "banner.py", *select_node_cases("test_abs"), status=1)
    assert project.read_results()["test_abs"]["crashes"] == ["run: SIGABRT"]


@pytest.mark.slow
def test_release_with_another_crash_does_not_qualify(project):
    project.write("crashing.py", CRASHING_ADAPTER)
    crashes = {
        "old": "ctypes.string_at(0)",
        "corrupting": "print('free(): invalid pointer'); os.abort()",
        "new": "print('Assertion `rank < 4` failed.'); os.abort()",
    }
    backends = {
        name: {"adapter": "crashing.py", "options": {"crash": crash}}
        for name, crash in crashes.items()
    }
    project.write(
        "pyproject.toml", tomlkit.dumps({"tool": {"onnx-matrix": {"backends": backends}}})
    )
    cases = select_node_cases("test_abs", "test_neg")
    project("qualify", "--baseline=old", "--candidate=corrupting", *cases, status=0)
    text = project("qualify", "--baseline=old", "--candidate=new", *cases, status=1).text
    assert "crash (run: SIGSEGV) -> crash (run: SIGABRT: Assertion `rank < N` failed.)" in text
