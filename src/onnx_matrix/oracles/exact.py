"""The exact outputs of a case and their noise, from the float64 reference."""

import functools
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData, DataSet, ModelFile, Outputs
from onnx_matrix.cases.decoders.calls import group_by_depth, isolate_calls
from onnx_matrix.cases.model_files import load_graph
from onnx_matrix.comparison.noise_estimation import Quantization
from onnx_matrix.comparison.outputs import derive_noise
from onnx_matrix.comparison.tolerance import is_inexact
from onnx_matrix.execution.client import Worker
from onnx_matrix.oracles.call_runs import CallRuns
from onnx_matrix.oracles.cuts import CutForm, CutMeter, CutObserver, CutReplacer
from onnx_matrix.oracles.delegation import compute_node
from onnx_matrix.oracles.exact_cache import ExactCache
from onnx_matrix.protocol import wire
from onnx_matrix.protocol.model_backend import get_required_inputs
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.interpreter import Interpreter, Run, Value
from onnx_matrix.reference.simulation import ARBITRARY_READING, SAMPLE_COUNT, Simulation
from onnx_matrix.system.cgroups import get_memory_limit
from onnx_matrix.system.errors import MatrixError

# Runs advance together as long as this holds about four of the largest value of each.
_MAX_GROUP_BYTES, _LIVE_VALUE_COUNT = 1 << 30, 4
# The score of a correct element has Student's distribution, with a degree of freedom per sample.
# One in 120,000 is above 10 with eight samples, and one in 44,000,000,000 with this many.
_REFINED_SAMPLE_COUNT = 4 * SAMPLE_COUNT
# Reading the limit takes longer than evaluating a small model.
_get_cached_memory_limit = functools.cache(get_memory_limit)
# Takes the indices of the data sets that are evaluated together, and their runs.
type _ObserverFactory = Callable[[list[int], list[Run]], CutObserver]
type _RunComputer = Callable[[list[int], CallRuns], Iterator[tuple[int, ExactRun]]]


class ExactRun(NamedTuple):
    """The reference's results for one data set."""

    values: dict[str, Any]  # By name: the outputs, after any cut tensors in their order.
    open_points: dict[str, int]  # As in `Simulation`.
    peak_bytes: int
    noise: list[Any] | None = None  # For each of `values`, if rounding was simulated.
    open_outputs: frozenset[str] = frozenset()  # Those that ONNX does not restrict.

    def list_noise(self, names: Sequence[str]) -> list[Any]:
        """Return the noise of each of the values `names`."""
        return [*map(dict(zip(self.values, self.noise or (), strict=True)).get, names)]


class Reference:
    """Computes the model of `content` in float64. `worker` computes the nodes that it lacks.

    Its methods raise UndefinedError if it cannot compute the model on these inputs.
    """

    def __init__(self, case: Case, content: CaseData, worker: Worker | None = None) -> None:
        self.case, self.content, self._worker = case, content, worker
        self.delegated_ops: set[str] = set()
        self._cache = ExactCache(case, content)
        self._runs: dict[tuple[str, int], ExactRun] = {}

    @property
    def open_points(self) -> dict[str, int]:
        """Each point that ONNX leaves open and the model meets, with its number of readings."""
        runs = self._get_runs("exact", self._indices, self._compute_exact)
        return {reason: count for run in runs for reason, count in run.open_points.items()}

    @property
    def open_outputs(self) -> set[str]:
        """The outputs that depend on an open point which allows any result."""
        runs = self._get_runs("exact", self._indices, self._compute_exact)
        return {name for run in runs for name in run.open_outputs}

    def compute_outputs(self, reading: int = 0) -> Outputs:
        """Return the outputs for each data set, rounded to their types, under `reading`."""
        compute = functools.partial(self._compute_exact, reading=reading)
        runs = self._get_runs(f"exact{reading or ''}", self._indices, compute)
        return [[run.values[name] for name in self.content.output_names] for run in runs]

    def simulate_rounding(self) -> list[ExactRun]:
        """Return the results for each data set, with the noise of each output."""
        return self._get_runs("noise", self._indices, self._compute_noise)

    def measure_cuts(self, names: Collection[str]) -> list[dict[str, CutForm]]:
        """Return for each data set the form of each of the tensors `names` that it can cut at."""
        compute = functools.partial(
            self._compute_exact, make_observer=lambda _, runs: CutMeter(runs, names)
        )

        def compute_forms(indices: list[int], calls: CallRuns) -> Iterator[tuple[int, ExactRun]]:
            for index, run in compute(indices, calls):
                forms = {name: x for name, x in run.values.items() if isinstance(x, CutForm)}
                yield index, run._replace(values=forms)

        return [run.values for run in self._get_runs("cuts", self._indices, compute_forms)]

    def simulate_segments(
        self, cuts: Sequence[Mapping[str, Any]], stream_names: Collection[str], is_cached: bool
    ) -> list[ExactRun]:
        """Return the results for each data set, whose runs continue from its tensors in `cuts`.

        `CutReplacer` describes `stream_names`. With `is_cached`, the results go into the cache.
        """
        make_observer = functools.partial(_make_replacer, cuts, stream_names)
        compute = functools.partial(self._compute_noise, make_observer=make_observer)
        # They stay out of `_runs`: they are large, and no later probe has the same `cuts`.
        if is_cached:
            kind = f"segments {wire.hash_frame(None, list(cuts)).hexdigest()}"
            runs = self._load_or_compute_runs(kind, self._indices, compute)
        else:
            runs = self._compute_runs(self._indices, compute)
        return [runs[index] for index in self._indices]

    def refine_segments(
        self,
        cuts: Sequence[Mapping[str, Any]],
        stream_names: Collection[str],
        index: int,
        names: Collection[str],
    ) -> dict[str, Any]:
        """Return the noise of `names` in the data set `index`, from further samples.

        The other arguments are those of `simulate_segments`.
        """
        # The values of an unsorted TopK are compared in the order of its indices.
        keys = {rule.ordered_by for name, rule in self.case.outputs.items() if name in names}
        names = [*names, *keys.intersection(self.content.output_names)]
        make_observer = functools.partial(_make_replacer, cuts, stream_names)
        compute = functools.partial(
            self._compute_noise,
            make_observer=make_observer,
            sample_count=_REFINED_SAMPLE_COUNT,
            names=names,
        )
        run = self._compute_runs([index], compute)[index]
        return dict(zip(run.values, run.noise or (), strict=True))

    def isolate_calls(self) -> Reference:
        """Return a reference whose data sets each stand alone, with exact values in fed inputs."""
        if not any(data.call for data in self.content.data_sets):
            return self
        return self.replace_data_sets(isolate_calls(self.content.data_sets, self.compute_outputs()))

    def replace_data_sets(self, data_sets: list[DataSet]) -> Reference:
        """Return the reference of the same model for `data_sets`, which shares its interpreter."""
        reference = Reference(self.case, self.content._replace(data_sets=data_sets), self._worker)
        if "interpreter" in vars(self):
            reference.interpreter = self.interpreter
        return reference

    @functools.cached_property
    def graph_model(self) -> onnx.ModelProto:
        """The model, without its weights if it is large."""
        return load_graph(self.content.model)

    @property
    def _indices(self) -> range:
        return range(len(self.content.data_sets))

    @functools.cached_property
    def interpreter(self) -> Interpreter:
        """The interpreter of the model, with its weights."""
        source = self.content.model
        if not isinstance(source, ModelFile):
            return self.make_interpreter(self.graph_model)
        return self.make_interpreter(onnx.load(source.path, "protobuf", load_external_data=False))

    def make_interpreter(self, model: onnx.ModelProto) -> Interpreter:
        """Return an interpreter of `model`, which has the external data of the case's model."""
        source, compute_missing = self.content.model, None
        if self._worker:
            compute_missing = functools.partial(compute_node, self._worker, self.case, model)
        directory = Path(source.path).parent if isinstance(source, ModelFile) else Path()
        return Interpreter(model, directory, compute_missing)

    def _get_runs(self, kind: str, indices: Sequence[int], compute: _RunComputer) -> list[ExactRun]:
        """Return the runs of `kind` at `indices`: from memory, the cache or `compute`."""
        missing = [index for index in indices if (kind, index) not in self._runs]
        for index, run in self._load_or_compute_runs(kind, missing, compute).items():
            self._runs[kind, index] = run
        return [self._runs[kind, index] for index in indices]

    def _load_or_compute_runs(
        self, kind: str, indices: Sequence[int], compute: _RunComputer
    ) -> dict[int, ExactRun]:
        """Return the runs of `kind` at `indices` from the cache, which gets any that it lacks."""
        runs = {index: run for index in indices if (run := self._cache.load_run(kind, index))}
        if missing := [index for index in indices if index not in runs]:
            start_time = time.monotonic()
            runs |= (computed := self._compute_runs(missing, compute))
            if not self.delegated_ops:
                self._cache.store_runs(kind, computed, time.monotonic() - start_time)
        return runs

    def _compute_runs(self, indices: Sequence[int], compute: _RunComputer) -> dict[int, ExactRun]:
        """Return the runs at `indices` from `compute`.

        `compute` gets the first calls of the sequences, then their second calls, and so on.
        """
        try:
            calls, computed = CallRuns(self.interpreter, self.content), dict[int, ExactRun]()
            for group in group_by_depth(self.content.data_sets, list(indices)):
                self.interpreter.peak_bytes = 0
                computed.update(compute(group, calls))
        except MatrixError, OSError, UndefinedError:
            raise
        except Exception as error:  # An invalid model may break any operator.
            raise UndefinedError(f"fails with {type(error).__name__}: {error}") from error
        self.delegated_ops |= self.interpreter.delegated_ops
        return computed

    def _compute_exact(
        self,
        indices: list[int],
        calls: CallRuns,
        reading: int = 0,
        make_observer: _ObserverFactory | None = None,
    ) -> Iterator[tuple[int, ExactRun]]:
        """Yield the exact run of each of `indices`. The largest shows how many fit in memory."""
        data_sets, group_size = self.content.data_sets, 1
        pending = sorted(indices, key=lambda index: -_count_elements(data_sets[index].inputs))
        while pending:
            group, pending = pending[:group_size], pending[group_size:]
            runs = [Run(Simulation(None, reading), position) for position in range(len(group))]
            values = self._evaluate_group(calls, group, runs, make_observer)
            peak_bytes = self.interpreter.peak_bytes
            for position, index in enumerate(group):
                outputs = {name: value.items[position] for name, value in values.items()}
                open_points = runs[position].simulation.open_points
                open_outputs = frozenset(name for name, value in values.items() if value.is_open)
                yield index, ExactRun(outputs, open_points, peak_bytes, None, open_outputs)
            group_size = _compute_group_size(peak_bytes)

    def _compute_noise(
        self,
        indices: list[int],
        calls: CallRuns,
        make_observer: _ObserverFactory | None = None,
        sample_count: int = SAMPLE_COUNT,
        names: Collection[str] = (),
    ) -> Iterator[tuple[int, ExactRun]]:
        """Yield the run of each of `indices` with its noise, at its outputs and at any cuts.

        With `names`, a run has only those values.
        """

        def evaluate_pass(group: list[int], runs: list[Run]) -> tuple[list[Run], dict[str, Value]]:
            values = self._evaluate_group(calls, group, runs, make_observer)
            return runs, {name: values[name] for name in names or values}

        exact_runs = self._get_runs("exact", indices, self._compute_exact)
        peak_bytes = max(run.peak_bytes for run in exact_runs)
        has_open_elements = any(0 in run.open_points.values() for run in exact_runs)
        run_count = _compute_group_size(peak_bytes)
        group_size = max(1, run_count // (1 + SAMPLE_COUNT))
        samples_per_pass = min(SAMPLE_COUNT, max(2, (run_count - 1) // 2 * 2))
        for start in range(0, len(indices), group_size):
            group, passes = indices[start : start + group_size], []
            for first in range(0, sample_count, samples_per_pass):
                sample_indices = [None, *range(sample_count)[first : first + samples_per_pass]]
                runs = [
                    Run(Simulation(sample_index), position)
                    for position in range(len(group))
                    for sample_index in sample_indices
                ]
                if has_open_elements and not first:
                    runs += (Run(Simulation(None, ARBITRARY_READING), x) for x in range(len(group)))
                passes.append(evaluate_pass(group, runs))
            if any(map(_has_numbers_at_ties, (x for _, item in passes for x in item.values()))):
                for runs, _ in list(passes):
                    fixed_runs = [
                        Run(Simulation(simulation.sample_index, has_fixed_decisions=True), position)
                        for simulation, position in runs
                        if not simulation.reading
                    ]
                    passes.append(evaluate_pass(group, fixed_runs))
            for position, index in enumerate(group):
                yield index, self._summarize_samples(index, position, passes, peak_bytes)

    def _summarize_samples(
        self,
        index: int,
        position: int,
        passes: list[tuple[list[Run], dict[str, Value]]],
        peak_bytes: int,
    ) -> ExactRun:
        """Return the run of the data set `index`, which is at `position` in each of `passes`."""
        names = list(passes[0][1])
        rows, fixed_rows = (
            {
                (simulation.sample_index, simulation.reading): [
                    values[name].items[run_index] for name in names
                ]
                for runs, values in passes
                for run_index, (simulation, run_position) in enumerate(runs)
                if run_position == position and simulation.has_fixed_decisions == is_fixed
            }
            for is_fixed in (False, True)
        )
        fixed_rows.pop((None, 0), None)
        open_points = next(
            run.simulation.open_points for run in passes[0][0] if run.data_set_index == position
        )
        exact, arbitrary = rows.pop((None, 0)), rows.pop((None, ARBITRARY_READING), None)
        data_set = self.content.data_sets[index]._replace(outputs=exact)
        quantizations = list(map(get_quantization, passes[0][1].values()))
        noise = derive_noise(
            self.case,
            names,
            data_set,
            [*rows.values()],
            quantizations,
            arbitrary,
            [*fixed_rows.values()],
        )
        values = dict(zip(names, exact, strict=True))
        return ExactRun(values, open_points, peak_bytes, noise)

    def _evaluate_group(
        self,
        calls: CallRuns,
        indices: list[int],
        runs: list[Run],
        make_observer: _ObserverFactory | None,
    ) -> dict[str, Value]:
        """Return any cuts and the outputs of `runs` on the data sets at `indices`, exported."""
        observer = make_observer(indices, runs) if make_observer else None
        max_element_count = get_max_element_count()

        def visit_value(name: str, value: Value) -> Value:
            if value.items[0].data.size > max_element_count:
                raise UndefinedError(f"needs more memory than this machine has, at {name}")
            return observer.visit_value(name, value) if observer else value

        inputs = [self.name_inputs(self.content.data_sets[index]) for index in indices]
        if not observer:
            return calls.evaluate_runs(indices, inputs, runs, visit_value)
        outputs = calls.evaluate_runs(indices, inputs, runs, visit_value, observer.visit_body_value)
        return observer.collect_results() | outputs

    def name_inputs(self, data_set: DataSet) -> dict[str, Any]:
        """Return the inputs of `data_set` by name."""
        names = (value.name for value in get_required_inputs(self.graph_model.graph))
        return data_set.overrides or dict(zip(names, data_set.inputs, strict=True))


def get_max_element_count() -> int:
    """Return the size of the largest tensor that the reference has the memory for."""
    # A pair of samples and their exact run must fit in half of the memory.
    return _get_cached_memory_limit() // 2 // (3 * _LIVE_VALUE_COUNT * 8)


def can_refine_noise(byte_count: int) -> bool:
    """Return whether `refine_segments` has the memory for values of `byte_count` bytes in all."""
    # It keeps every sample and, at worst, an exact run for each pair. Ties double both.
    return 3 * _REFINED_SAMPLE_COUNT * byte_count <= _get_cached_memory_limit() // 2


def _make_replacer(
    cuts: Sequence[Mapping[str, Any]],
    stream_names: Collection[str],
    indices: list[int],
    runs: list[Run],
) -> CutReplacer:
    """Return the observer of `runs`, on the data sets whose tensors are at `indices` in `cuts`."""
    return CutReplacer(runs, [cuts[index] for index in indices], stream_names)


def _has_numbers_at_ties(value: Value) -> bool:
    """Return whether the exported `value` is a tensor of floats that a turned decision changes."""
    return value.has_ties and isinstance(item := value.items[0], np.ndarray) and is_inexact(item)


def get_quantization(value: Value) -> Quantization:
    if value.is_first_quantization:
        return Quantization.FIRST
    return Quantization.PROPAGATED if value.is_quantized else Quantization.NONE


def _count_elements(inputs: list[Any]) -> int:
    return sum(value.size for value in inputs if isinstance(value, np.ndarray))


def _compute_group_size(peak_bytes: int) -> int:
    """Return how many runs may advance together, if their largest value has `peak_bytes`."""
    return max(1, math.floor(_MAX_GROUP_BYTES / (_LIVE_VALUE_COUNT * max(1, peak_bytes))))
