"""Runs the models of the `judge` section on correct and faulty backends, by public interfaces."""

import contextlib
import hashlib
import json
import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import tomlkit

import onnx_matrix
from benchmarks import judge_faults
from benchmarks.judge_catalog import MODELS, ensure_model
from benchmarks.judge_targets import locate_faults
from benchmarks.timing import time_command
from onnx_matrix import Outcome

ORACLE = "ort-cpu"
CORRECT_BACKENDS = (
    *(ORACLE, "unoptimised", "ort-cpu@1.24.4", "ort-cpu@1.28.0"),
    *("openvino", "tract", "torch"),
)
ONNX_MATRIX_COMMAND = [sys.executable, "-m", "onnx_matrix"]
_FAULT_BACKENDS = {
    fault: f"fault-{index}"
    for index, fault in enumerate([*judge_faults.MODEL_FAULTS, *judge_faults.LAYER_FAULTS])
}


class Trial(NamedTuple):
    """The parameters of one verdict."""

    model: str
    subject: str  # The name of a correct backend or of a fault.
    against: str = ""
    data_set_count: int = 1

    @property
    def case_id(self) -> str:
        return self.model if self.data_set_count == 1 else f"{self.model}-x{self.data_set_count}"

    @property
    def is_held_out(self) -> bool:
        return MODELS[self.model].is_held_out or self.subject in judge_faults.HELD_OUT_FAULTS


class Verdict(NamedTuple):
    """The result of one trial."""

    outcome: Outcome
    message: str
    segment: str
    output: str  # The first tensor that differs.
    is_segment_correct: bool  # Whether `segment` contains the node of a fault in one layer.


def _flatten_floats(output: Any) -> Any:
    """Return the floating-point values of a tensor, or of ZipMap's dicts, as a float64 vector."""
    if isinstance(output, list):
        output = np.array([[row[key] for key in sorted(row)] for row in output])
    array = np.asarray(output)
    return array.astype(np.float64).ravel() if array.dtype.kind == "f" else np.zeros(0)


def _compute_distance(outputs: Sequence[Any], expected_outputs: Sequence[Any]) -> float:
    """Return the largest relative L2 distance of a float output, or inf for another size or NaN."""
    distances = [0.0]
    for actual, expected in zip(
        map(_flatten_floats, outputs), map(_flatten_floats, expected_outputs), strict=True
    ):
        if actual.size != expected.size or not np.isfinite(actual).all():
            return math.inf
        if error := float(np.linalg.norm(actual - expected)):
            norm = float(np.linalg.norm(expected))
            distances.append(error / norm if norm else math.inf)
    return max(distances)


def _compute_source_digest() -> str:
    """Return a digest of the code that distances depend on. The adapters pin their runtimes."""
    directory = Path(__file__).parent
    paths = [directory / f"judge_{name}.py" for name in ("faults", "targets", "trials")]
    paths += sorted(path for path in directory.with_name("adapters").iterdir() if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


class TrialRunner:
    """A project in `directory` with `models` as its cases, and a backend for each fault."""

    def __init__(self, directory: Path, models: Iterable[str], log_path: Path) -> None:
        self._directory, self._log_path = directory, log_path
        self._model_directories = {name: ensure_model(name) for name in models}
        self.targets = {
            name: locate_faults(onnx.load(path / "model.onnx", load_external_data=False).graph)
            for name, path in self._model_directories.items()
        }
        # The distance from the outputs of ORACLE, by (model, subject). It is independent of the
        # comparison under test.
        self.distances: dict[tuple[str, str], float] = {}
        self._verdicts: dict[Trial, Verdict] = {}
        self._backends: dict[str, Any] = {}
        self._run_count = 0
        self._write_project()
        log_path.write_text("")

    def _write_project(self) -> None:
        """Write the pyproject.toml that defines the unoptimised and the faulty backends."""
        faulty_backend = {"extends": ORACLE, "adapter": judge_faults.__file__}
        backends: dict[str, Any] = {
            "unoptimised": {"extends": ORACLE, "options": {"optimization": "none"}},
            "faulty": faulty_backend,
        }
        for fault, backend_name in _FAULT_BACKENDS.items():
            rules = [
                {
                    "include": [rf"^{re.escape(model)}(-x\d+)?$"],
                    "options": {"fault": fault, "target": targets[fault].option},
                }
                for model, targets in self.targets.items()
                if fault in targets
            ]
            backends[backend_name] = faulty_backend | {"rules": rules}
        project = {"tool": {"onnx-matrix": {"backends": backends}}}
        (self._directory / "pyproject.toml").write_text(tomlkit.dumps(project))

    def measure_distances(self, subjects: Sequence[str]) -> None:
        """Add to `distances` each model on each of `subjects` that applies to it and can run it.

        Distances are cached beside each model, until the faults, this file or an adapter changes.
        """
        digest = _compute_source_digest()
        for name, directory in self._model_directories.items():
            path = directory.with_name(f"distances-{digest}.json")
            distances = json.loads(path.read_text()) if path.exists() else {}
            if missing_subjects := [
                subject
                for subject in subjects
                if subject not in distances
                and (subject in CORRECT_BACKENDS or subject in self.targets[name])
            ]:
                distances.update(self._measure_model_distances(name, missing_subjects))
                temporary_path = path.with_suffix(f".{os.getpid()}")
                temporary_path.write_text(json.dumps(distances))
                temporary_path.replace(path)
            self.distances |= {
                (name, subject): distances[subject]
                for subject in subjects
                if distances.get(subject) is not None
            }
        self._backends.clear()  # This stops their workers.

    def _measure_model_distances(
        self, name: str, subjects: Sequence[str]
    ) -> Iterator[tuple[str, float | None]]:
        """Yield each of `subjects` with its distance on the model `name`, or None if it fails."""
        print(f"Measuring the distances on {name} (once)", file=sys.stderr)
        directory = self._model_directories[name]
        model, arrays = onnx.load(directory / "model.onnx"), np.load(directory / "inputs.npz")
        inputs = [arrays[value.name] for value in model.graph.input]
        oracle = self._ensure_backend(ORACLE).prepare(model)
        expected_outputs = oracle.run(inputs)
        for subject in subjects:
            if subject == ORACLE:
                outputs = expected_outputs
            elif subject in CORRECT_BACKENDS:
                try:
                    outputs = self._ensure_backend(subject).run_model(model, inputs)
                except onnx_matrix.BackendError as error:
                    # A crash or a timeout may be transient, so it is not cached.
                    if error.outcome in (Outcome.UNSUPPORTED, Outcome.ERROR):
                        yield subject, None
                    continue
            elif "names" in (option := self.targets[name][subject].option):
                # The graph is unchanged, so the oracle's session is reused.
                outputs = judge_faults.run_with_fault(
                    oracle, model.graph, subject, option["names"], inputs
                )
            else:
                outputs = self._ensure_backend("faulty").run_model(
                    model, inputs, fault=subject, target=option
                )
            yield subject, _compute_distance(outputs, expected_outputs)

    def _ensure_backend(self, name: str) -> Any:
        """Return the project's backend `name`, starting it if needed."""
        if name not in self._backends:
            with contextlib.chdir(self._directory):
                self._backends[name] = onnx_matrix.backend(name)
        return self._backends[name]

    def compute_noise(self, model: str) -> float:
        """Return the largest finite distance of a correct backend on `model`, at least 2**-23."""
        distances = (self.distances.get((model, name), 0) for name in CORRECT_BACKENDS)
        return max([2.0**-23, *filter(math.isfinite, distances)])

    def run_trials(self, trials: Iterable[Trial]) -> dict[Trial, Verdict]:
        """Return the verdict of each of `trials`. New ones share one run for each backend."""
        trials, batches = list(trials), defaultdict(list)
        for trial in trials:
            if trial not in self._verdicts:
                batches[trial.subject, trial.against].append(trial)
        for batch in batches.values():
            for trial, verdict in self._run_batch(batch):
                self._verdicts[trial] = verdict
                self._log_verdict(trial, verdict)
        return {trial: self._verdicts[trial] for trial in trials}

    def _run_batch(self, trials: list[Trial]) -> Iterator[tuple[Trial, Verdict]]:
        """Run `trials`, which have the same `subject` and `against`, in one `onnx-matrix run`."""
        subject, against = trials[0].subject, trials[0].against
        print(f"Running {subject}{against and f' against {against}'}", file=sys.stderr)
        self._run_count += 1
        run_directory = self._directory / "runs" / str(self._run_count)
        cases_directory, output_directory = run_directory / "cases", run_directory / "reports"
        cases_directory.mkdir(parents=True)
        for trial in trials:
            (cases_directory / trial.case_id).symlink_to(self._ensure_case(trial))
        command = [*ONNX_MATRIX_COMMAND, "run", _FAULT_BACKENDS.get(subject, subject)]
        command += ["--cases", str(cases_directory), "--out", str(output_directory)]
        command += ["--against", against] if against else []
        time_command(command, self._directory, allowed_statuses=(0, 1))
        results = {
            result.case: result
            for record in onnx_matrix.read_records(output_directory)
            for result in record.results
        }
        for trial in trials:
            result = results[trial.case_id]
            segment = result.segment
            output = result.differences[0].output if result.differences else ""
            target = self.targets[trial.model].get(subject)
            end = segment.partition(" -> ")[2].rpartition(" (")[0]
            is_segment_correct = bool(target and end in target.segment_ends)
            yield (
                trial,
                Verdict(result.outcome, result.message, segment, output, is_segment_correct),
            )

    def _ensure_case(self, trial: Trial) -> Path:
        """Return the directory of the case of `trial`, writing its data sets if needed.

        The first data set has the model's stored inputs. The others add noise to the float inputs.
        """
        model_directory = self._model_directories[trial.model]
        if trial.data_set_count == 1:
            return model_directory
        directory = self._directory / "data-sets" / trial.case_id
        if not directory.exists():
            directory.mkdir(parents=True)
            (model_directory / "model.onnx").copy_into(directory)
            arrays, rng = dict(np.load(model_directory / "inputs.npz")), np.random.default_rng(0)
            for index in range(trial.data_set_count):
                inputs = {
                    name: rng.normal(array, 0.2 * array.std()).astype(array.dtype)
                    if index and array.dtype.kind == "f"
                    else array
                    for name, array in arrays.items()
                }
                np.savez(directory / f"inputs_{index:03}.npz", **inputs)
        return directory

    def _log_verdict(self, trial: Trial, verdict: Verdict) -> None:
        """Append a JSON line for `trial` to the log. An infinite or unknown distance is null."""
        distance = self.distances.get((trial.model, trial.subject), math.inf)
        target = self.targets[trial.model].get(trial.subject)
        fields = trial._asdict() | verdict._asdict()
        fields |= {
            "is_held_out": trial.is_held_out,
            "faulty_node": target.node_name if target else "",
            "distance": distance if math.isfinite(distance) else None,
            "noise": self.compute_noise(trial.model) if self.distances else None,
        }
        with self._log_path.open("a") as file:
            print(json.dumps(fields), file=file)
