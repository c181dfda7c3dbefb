"""Rules on the source's structure that import contracts cannot express."""

import ast

from support import ROOT

SOURCE = ROOT / "src" / "onnx_matrix"


def writes_outcome(node):
    """Return whether `node` constructs a Result, or may replace the outcome of one."""
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return any(
            getattr(key, "value", None) == "outcome" and "Outcome." in ast.unparse(value)
            for key, value in pairs
        )
    if not isinstance(node, ast.Call):
        return False
    name = ast.unparse(node.func).rpartition(".")[2]
    has_outcome = any(keyword.arg == "outcome" for keyword in node.keywords)
    sets_outcome = "setattr" in name and "'outcome'" in ast.unparse(node)
    return name == "Result" or (name == "replace" and has_outcome) or sets_outcome


def test_only_the_classifier_writes_outcomes():
    writers = {
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.py")
        if any(map(writes_outcome, ast.walk(ast.parse(path.read_text()))))
    }
    assert writers == {"runner/classifier.py"}


def test_each_test_file_is_named_after_a_source_module():
    for path in ROOT.glob("tests/*/**/test_*.py"):
        relative = path.relative_to(ROOT / "tests")
        directory = (
            ROOT if relative.parts[0] in ("adapters", "suites") else SOURCE
        ) / relative.parent
        name = path.stem.removeprefix("test_")
        # The package's own name, "all" or "main" stands for the package as a whole.
        modules = ["all", "main", directory.name, *(item.stem for item in directory.iterdir())]
        assert any(f"{name}_".startswith(f"{module}_") for module in modules), relative
