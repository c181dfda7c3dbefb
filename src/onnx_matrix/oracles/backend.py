"""Another backend as a case's oracle."""

from onnx_matrix.cases.content import Outputs
from onnx_matrix.comparison.tensors import ComparisonResult
from onnx_matrix.comparison.values import merge_comparisons
from onnx_matrix.execution.client import Worker
from onnx_matrix.oracles.computed import OracleOutputs
from onnx_matrix.oracles.oracle import Oracle, OracleComparison
from onnx_matrix.oracles.stored import StoredOracle
from onnx_matrix.records.result import UnverifiedReason


class BackendOracle(Oracle):
    """Compares with what `worker` computes for the case of `stored`.

    With `replaces_stored`, those outputs alone decide. Otherwise they decide only where no output
    is stored, and elsewhere show how far the subject's outputs have drifted.
    """

    def __init__(self, worker: Worker, stored: StoredOracle, replaces_stored: bool) -> None:
        self._name = worker.backend.name
        self._computed = computed = OracleOutputs(worker, stored.case, stored.content)
        data_sets = computed.stored.data_sets
        lacks_outputs = any(
            data.outputs is None or any(item.get("is_unknown") for item in data.allowed.values())
            for data in data_sets
        )
        self.has_run_inputs = self.has_run_model = bool(computed.outputs)
        self._is_used = (replaces_stored or lacks_outputs) and not computed.unverified_reason
        keeps_stored = not replaces_stored and any(data.outputs is not None for data in data_sets)
        self.case, self.content = (
            computed.case,
            computed.stored if keeps_stored else computed.content,
        )
        self._stored = StoredOracle(self.case, self.content) if keeps_stored else None
        self.other_outputs = computed.outputs
        self.steady_output_names = computed.steady_output_names

    def compare(self, outputs: Outputs) -> OracleComparison:
        """Compare `outputs` with the computed outputs, and with any stored ones that count."""
        computed = self._computed
        drift = computed.compare(outputs)
        return OracleComparison(
            self._add_stored(self._stored, outputs, drift) if self._stored else drift,
            drift if computed.outputs else None,
            self._name,
            self._is_used,
            computed.detail,
        )

    def _add_stored(
        self, oracle: StoredOracle, outputs: Outputs, drift: ComparisonResult
    ) -> ComparisonResult:
        """Return the comparison with the stored outputs, combined with `drift`."""
        stored = oracle.compare(outputs).deciding
        if not self._is_used:
            return stored
        is_missing = stored.unverified_reason in (
            UnverifiedReason.NO_EXPECTED_OUTPUT,
            UnverifiedReason.NO_SIGNAL,
        )
        return merge_comparisons(
            [stored._replace(unverified_reason=None) if is_missing else stored, drift]
        )
