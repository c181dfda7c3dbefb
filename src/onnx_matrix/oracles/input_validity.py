"""Asks the float64 reference whether generated or varied inputs are valid for their model."""

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.comparison.degenerate_outputs import list_nonempty_tensors
from onnx_matrix.oracles.exact import Reference
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.graph import TensorType
from onnx_matrix.reference.interpreter import Run, Value
from onnx_matrix.reference.simulation import Simulation
from onnx_matrix.system.errors import MatrixError


class InputValidator:
    """Computes the model of `content` on any of its data sets."""

    def __init__(self, case: Case, content: CaseData) -> None:
        self._case, self._content = case, content
        self._open_points: dict[int, set[str] | None] = {}  # By the id of a data set.

    def can_compute(self, data: DataSet) -> bool:
        """Return whether the reference computes the model on `data`."""
        return self._find_open_points(data) is not None

    def can_compute_all(self, data_sets: list[DataSet]) -> bool:
        """Return whether it computes all of `data_sets`, for which it reads each weight once."""
        try:
            Reference(self._case, self._content._replace(data_sets=data_sets)).compute_outputs()
        except UndefinedError:
            return False
        return True

    def is_defined(self, data: DataSet) -> bool:
        """Return whether a backend must compute `data`.

        It need not if ONNX leaves a result open that it specifies for the first data set.
        """
        open_points, first = self._find_open_points(data), self._content.data_sets[0]
        if not open_points:
            return open_points is not None
        return data is not first and open_points <= (self._find_open_points(first) or set())

    def _find_open_points(self, data: DataSet) -> set[str] | None:
        """Return the results that ONNX does not specify for `data`, or None if it gives none."""
        if id(data) not in self._open_points:
            reference = Reference(self._case, self._content._replace(data_sets=[data]))
            try:
                has_values = bool(list_nonempty_tensors(reference.compute_outputs()))
                points = {text for text, count in reference.open_points.items() if count == 1}
                self._open_points[id(data)] = points if has_values else points | {"empty"}
            except UndefinedError:
                self._open_points[id(data)] = None
        return self._open_points[id(data)]


def is_valid_variation(case: Case, content: CaseData, varied: DataSet) -> bool:
    """Return whether a backend must compute `varied`, which has other values than `content`.

    ONNX must specify the result of each node, since a backend may run one that no output needs.
    No declared size may change, since a backend may have allocated memory by it.
    """
    try:
        sizes, has_open_points = _trace_declared_sizes(case, content, varied)
        if has_open_points:
            return False
        return sizes == _trace_declared_sizes(case, content, content.data_sets[0])[0]
    except MatrixError, OSError:
        raise
    except Exception:  # Invalid inputs may break any operator, and not only with UndefinedError.
        return False


def _trace_declared_sizes(
    case: Case, content: CaseData, data: DataSet
) -> tuple[dict[str, list[int]], bool]:
    """Run every node on `data`. Return each tensor's declared sizes, and whether a result is open.

    A size is declared if the model gives it as a number, or as the symbol of an input's dimension.
    """
    reference = Reference(case, content)
    interpreter, sizes = reference.interpreter, {}
    graph, proto = interpreter.graph, interpreter.model.graph
    dimensions = {
        info.name: info.type.tensor_type.shape.dim for info in (*proto.value_info, *proto.output)
    }
    symbols = {x.dim_param for info in proto.input for x in info.type.tensor_type.shape.dim} - {""}

    def record_sizes(name: str, value: Value) -> Value:
        pairs = zip(value.items[0].shape, dimensions.get(name, ()), strict=False)
        sizes[name] = [size for size, x in pairs if x.dim_value > 0 or x.dim_param in symbols]
        return value

    used_names = {"", *(name for node in graph.nodes for name in node.referenced_names)}
    unused_names = {name for node in graph.nodes for name in node.outputs} - used_names
    unused = dict.fromkeys(sorted(unused_names), TensorType(None, ()))
    interpreter.graph, run = graph._replace(outputs={**unused, **graph.outputs}), Run(Simulation())
    interpreter.evaluate_runs([reference.name_inputs(data)], [run], record_sizes)
    return sizes, bool(run.simulation.open_points)
