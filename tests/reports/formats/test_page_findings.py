"""Tests of which files of a finding the page embeds."""

import base64
import shutil
import zlib

import pytest
from support import ROOT

from onnx_matrix.fuzzing.proposal import Proposal
from onnx_matrix.records.findings import read_all_findings
from onnx_matrix.reports.formats.page.evidence import EvidenceStore
from onnx_matrix.reports.formats.page.findings import serialize_finding


@pytest.mark.parametrize("model", ["", "private.onnx", None])
def test_script_is_embedded_only_if_the_graph_is_known_to_be_generated(tmp_path, model):
    shutil.copytree(ROOT / "tests/formats/1-pinned/fuzz", tmp_path / "mine")
    ((directory, finding),) = read_all_findings(tmp_path)
    (directory / "repro.py").write_text("weights = [7001]")
    if model is not None:
        origin = Proposal(None, (), model=model).describe_origin(1)
        (directory / "report.md").write_text(f"# Title\n\n{origin}\n\nconstant w = [7002]")
    serialize_finding(store := EvidenceStore(), directory, finding)
    text = zlib.decompress(base64.b64decode(store.compress_items())).decode()
    assert '"op":"Floor"' in text and {"7001" in text, "7002" in text} == {model == ""}
