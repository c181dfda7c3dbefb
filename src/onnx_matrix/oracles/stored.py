"""The outputs that are stored with a case, as its oracle."""

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData, Outputs
from onnx_matrix.comparison.degenerate_outputs import has_only_constant_outputs
from onnx_matrix.comparison.outputs import compare_outputs
from onnx_matrix.oracles.oracle import Oracle, OracleComparison
from onnx_matrix.records.result import UnverifiedReason


class StoredOracle(Oracle):
    """Compares the subject's outputs with those in `content`."""

    def __init__(self, case: Case, content: CaseData) -> None:
        self.case, self.content = case, content

    def compare(self, outputs: Outputs) -> OracleComparison:
        comparison = compare_outputs(outputs, self.case, self.content)
        if comparison.is_match and has_only_constant_outputs(self.case, self.content):
            comparison = comparison._replace(unverified_reason=UnverifiedReason.NO_SIGNAL)
        return OracleComparison(comparison)

    def replace_inputs(self, case: Case, content: CaseData) -> Oracle:
        return StoredOracle(case, content)
