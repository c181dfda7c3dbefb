"""The suites in the user's project, whose `suites/` directory has the layout of this one."""

from onnx_matrix.cases.generated import find_generated_suites
from onnx_matrix.cases.suite import find_suite_files, load_suites
from onnx_matrix.config.project import find_project
from onnx_matrix.system.declarations import is_onnx_matrix_checkout

_DIRECTORY = find_project().root / "suites"

SUITES = (
    []
    if is_onnx_matrix_checkout(_DIRECTORY.parent)
    else [
        *(suite for file in find_suite_files(_DIRECTORY) for suite in load_suites(file)),
        *find_generated_suites(_DIRECTORY / "rules"),
    ]
)
