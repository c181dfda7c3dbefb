"""The cases of adopted `fuzz` findings, which a project stores beside its expectation files."""

import os
from pathlib import Path

from msgspec.structs import replace

from onnx_matrix.cases.case import FILES_SOURCE, FUZZ_SUITE, Case, Corpus, FileSource
from onnx_matrix.cases.selection import Selection
from onnx_matrix.system.files import format_path


def load_findings(selection: Selection) -> Corpus:
    """Return a case for each of `selection.findings`. One whose files are missing is invalid."""
    cases = []
    for case_id, location in selection.findings.items():
        model = Path(location, "model.onnx")
        paths = [*model.parent.glob("data.json"), *sorted(model.parent.glob("test_data_set_*"))]
        source = FileSource(os.fsencode(model), data=tuple(os.fsencode(x.name) for x in paths))
        required_patterns = ("model.onnx", "data.json", "test_data_set_*/output_*.pb")
        is_complete = all(any(model.parent.glob(pattern)) for pattern in required_patterns)
        error_message = (
            "" if is_complete else f"{format_path(model.parent)} lacks the finding's case"
        )
        case = Case(id=case_id, suite=FUZZ_SUITE, source=source, error_message=error_message)
        cases.append(_add_metadata(case, source) if selection.ops else case)
    return Corpus(FILES_SOURCE, cases)


def _add_metadata(case: Case, source: FileSource) -> Case:
    """Return `case` with the metadata of its model, which only `--op` needs before it runs."""
    from onnx_matrix.cases.metadata import read_metadata  # These import numpy and onnx.
    from onnx_matrix.cases.models.loader import read_local_graph

    model = read_local_graph(source)
    return replace(case, metadata=read_metadata(model)) if model else case
