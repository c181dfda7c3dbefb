"""Preparing and running one model on one worker, and checking its device placement."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import DataSet, ModelFile
from onnx_matrix.cases.decoders.calls import Call, clear_padding, get_links
from onnx_matrix.execution.client import BackendError, Worker
from onnx_matrix.execution.run_options import DEFAULT_OPTIONS, RunOptions
from onnx_matrix.protocol import messages, wire
from onnx_matrix.protocol.messages import Success
from onnx_matrix.records.result import Outcome, Stage

# Outputs may be this much larger than the expected ones and still be fetched and described.
_OUTPUT_MARGIN_BYTES = 32 << 20
# Races occur more often with more threads than cores.
_LARGE_CASE_MIN_THREADS = 4


class ExecutionResult(NamedTuple):
    """The outputs or the failure of one case on a backend, before any comparison."""

    outputs: list[list[Any]] | None  # For each data set. None if it failed or computes nothing.
    failure: BackendError | None
    seconds: dict[Stage, float]
    fallback: tuple[str, ...]  # The operator and name of each node that ran on the CPU.
    previous_case: str  # The id of the case that the same process ran before this one.
    finished_count: int = 0  # How many data sets it ran, before any failure.
    reruns: tuple[list[list[Any]], ...] = ()  # The outputs of each run after the first.
    threads: int = 0
    is_changed: bool = False  # Whether the backend's transform changed the model.
    extra_outputs: Sequence[list[Any]] = ()  # For each of `extra_data_sets`, if all of them ran.
    extra_failure: BackendError | None = None  # Of the first of those.


class Session:
    """One model on one worker. Only the time in the worker counts towards the timeout.

    Either call `send_case` and then `receive_result`, which allows pipelining, or call the other
    methods, which each wait for one reply and raise BackendError on a failure.
    """

    def __init__(
        self,
        worker: Worker,
        case: Case,
        model: bytes | ModelFile,
        options: RunOptions = DEFAULT_OPTIONS,
        handle: int = 0,
    ) -> None:
        """Wait until `worker` is ready. `handle` identifies `model` among those that it holds."""
        self._info = worker.wait_until_ready()
        self.computes = self._info.computes
        self._worker, self._case, self._model, self._handle = worker, case, model, handle
        self._model_file = model if isinstance(model, ModelFile) else ModelFile("", False)
        self._model_bytes = None if isinstance(model, ModelFile) else model
        self._rule, self._options = worker.backend.resolve_rule(case), options
        self._pending_requests: deque[messages.Request] = deque()
        self._calls: list[Call | None] = []  # Of each request from `send_case`.
        self._deferred_runs: list[tuple[messages.Run, list[Any]]] = []
        self._is_model_loaded = False
        self._seconds = {Stage.PREPARE: 0.0, Stage.RUN: 0.0}
        self._fallback: tuple[str, ...] = ()
        self._checked_placement: object = None
        self._run_count, self._extra_count, self.last_reply = 1, 0, Success(0)

    @property
    def is_stale(self) -> bool:
        """Whether the worker process that this session started on has been stopped."""
        return self._worker.info is not self._info

    @property
    def is_prepared(self) -> bool:
        """Whether the process that prepared the model still holds it."""
        return self._is_model_loaded and self._worker.wait_until_ready() is self._info

    def send_case(
        self, data_sets: list[DataSet], run_count: int = 1, extra_data_sets: Sequence[DataSet] = ()
    ) -> None:
        """Queue the requests that prepare the model and run `data_sets` `run_count` times.

        `extra_data_sets` then run once. The first may be invalid, so its failure is kept apart.

        Sessions on one worker must call `receive_result` in the order of their `send_case` calls.
        On a device, a model runs only once its placement is accepted, so `receive_result` must
        precede the next `send_case`.
        """
        self._case_arguments = data_sets, run_count, extra_data_sets
        data_sets = [*data_sets * run_count, *extra_data_sets] if self.computes else []
        self._run_count, self._extra_count = run_count, len(extra_data_sets) * self.computes
        self._calls = [data.call for data in data_sets]
        self._send_prepare(not data_sets)
        for index, data in enumerate(data_sets):
            has_known_size = data.outputs is not None and not data.allowed
            max_output_bytes = (
                2 * count_bytes(data.outputs) + _OUTPUT_MARGIN_BYTES if has_known_size else None
            )
            names, inputs = get_named_inputs(data)
            is_last = index == len(data_sets) - 1
            links = data.call.links if data.call else None
            request = messages.Run(self._handle, is_last, names, max_output_bytes, links)
            self._deferred_runs.append((request, inputs))
        if self._worker.backend.device == "CPU":
            self._send_deferred_runs()

    def _send_deferred_runs(self) -> None:
        """Queue the `Run` requests that `send_case` has made."""
        for request, inputs in self._deferred_runs:
            self._send_request(request, inputs)
        self._deferred_runs.clear()

    def receive_result(self) -> ExecutionResult:
        """Return the outputs, or the first failure, of the requests from `send_case`.

        If the fork server exits, the case runs again. The server runs no model, so the case is the
        cause only if that recurs.
        """
        result = self._collect_replies()
        if not any(x and x.has_lost_server for x in (result.failure, result.extra_failure)):
            return result
        session = Session(self._worker, self._case, self._model, self._options, self._handle)
        session.send_case(*self._case_arguments)
        return session._collect_replies()

    def _collect_replies(self) -> ExecutionResult:
        """Return the result that the replies to the requests from `send_case` give."""
        previous_case, failure, outputs = self._worker.last_case_id, None, list[Any]()
        extra_outputs, extra_failure = list[list[Any]](), None
        try:
            self._receive_value()
            self._send_deferred_runs()
            data_set_count = (len(self._pending_requests) - self._extra_count) // self._run_count
            while len(self._pending_requests) > self._extra_count:
                outputs.append(clear_padding(self._receive_value(), self._calls[len(outputs)]))
                first = outputs[(len(outputs) - 1) % data_set_count]
                if wire.is_identical(first, outputs[-1]):
                    outputs[-1] = first  # Repeated calls then take no memory.
            if self._extra_count:
                extra_outputs, extra_failure = self._receive_extra_outputs()
        except BackendError as error:
            failure = error.with_traceback(None)
        outputs_per_run = 0 if failure else len(outputs) // self._run_count
        first_run, *reruns = [
            outputs[index * outputs_per_run : (index + 1) * outputs_per_run]
            for index in range(self._run_count)
        ]
        return ExecutionResult(
            first_run or None,
            failure,
            self._seconds,
            self._fallback,
            previous_case,
            len(outputs),
            tuple(filter(None, reruns)),
            self.last_reply.threads,
            self.last_reply.is_changed,
            extra_outputs,
            extra_failure,
        )

    def _receive_extra_outputs(self) -> tuple[list[list[Any]], BackendError | None]:
        """Return the outputs of the extra data sets, or the first one's failure. None is timed."""
        outputs, run_seconds = list[list[Any]](), self._seconds[Stage.RUN]
        try:
            for call in self._calls[-self._extra_count :]:
                self._seconds[Stage.RUN] = 0
                outputs.append(clear_padding(self._receive_value(), call))
        except BackendError as error:
            if outputs:
                raise
            return [], error.with_traceback(None)
        finally:
            self._seconds[Stage.RUN] = run_seconds
        return outputs, None

    def prepare_model(self) -> None:
        """Prepare the model, which stays in the worker until `release_model`."""
        self._send_prepare(is_last=not self.computes)
        self._receive_value()

    def run_model(self, inputs: list[Any]) -> list[Any]:
        """Return the outputs of the prepared model for `inputs`."""
        self._seconds = dict.fromkeys(self._seconds, 0.0)  # Each call has the full timeout.
        self._send_request(messages.Run(self._handle, is_last=False), inputs)
        return list(self._receive_value())

    def take_timing_sample(self, data_sets: list[DataSet], seconds: float) -> messages.TimingSample:
        """Run the prepared model repeatedly for about `seconds`, on a timing worker.

        `data_sets` are one that stands alone, or the calls of one sequence.
        """
        self._seconds = dict.fromkeys(self._seconds, 0.0)
        if data_sets[0].call:
            links = list(map(get_links, data_sets))
            # The zeros that stand for fed inputs would count as the backend's memory.
            values = [
                item.fill_inputs(data.inputs, dict.fromkeys(item.fed_inputs))
                for item, data in zip(links, data_sets, strict=True)
            ]
            self._send_request(messages.Time(self._handle, seconds, links=links), values)
        else:
            names, inputs = get_named_inputs(data_sets[0])
            self._send_request(messages.Time(self._handle, seconds, names), inputs)
        return messages.TimingSample(*self._receive_value())

    def convert_model(self) -> bytes:
        """Return the transformed model, or else the result of the adapter's `convert`."""
        self._send_request(messages.Convert(*self._model_file), self._model_bytes)
        return bytes(self._receive_value())

    def release_model(self) -> None:
        """Free the prepared model, if the worker still holds it."""
        if self._is_model_loaded and not self.is_stale:
            self._send_request(messages.Release(self._handle))
            self._receive_value()

    def _send_prepare(self, is_last: bool) -> None:
        """Queue the `Prepare` request. With `is_last`, the worker then releases the model."""
        is_large = self._run_count > 1 and self._case.runs > 1
        self._send_request(
            messages.Prepare(
                self._handle,
                self._case.id,
                self._rule.options | self._options.backend_options,
                *self._model_file,
                is_last,
                _LARGE_CASE_MIN_THREADS if is_large else 0,
                self._options.skips_transform,
                self._options.exposed,
            ),
            self._model_bytes,
        )

    def _send_request(self, request: messages.Request, value: Any = None) -> None:
        """Queue `request` and its `value`, and add it to the pending requests."""
        self._worker.send_request(request, value)
        self._pending_requests.append(request)

    def _receive_value(self) -> Any:
        """Return the next reply's value, after checking any new placement in that reply.

        On BackendError, discard the other pending replies and raise it.
        """
        try:
            stage, reply, value = self._receive_reply()
            if reply.placement is not None and reply.placement != self._checked_placement:
                self._checked_placement = reply.placement
                self._check_placement(stage, reply.placement)
        except BackendError:
            self._discard_pending_replies()
            raise
        return value

    def _receive_reply(self) -> tuple[Stage, Success, Any]:
        """Return the stage, reply and value of the oldest pending request, and add up its time."""
        request, timeout = (
            self._pending_requests.popleft(),
            self._options.timeout or self._rule.timeout,
        )
        assert timeout
        stage = (
            Stage.PREPARE if isinstance(request, messages.Prepare | messages.Convert) else Stage.RUN
        )
        if stage is Stage.PREPARE:
            self._worker.begin_case(self._case.id)
        self._is_model_loaded = False
        # The timeout applies to the average of a case's repeated runs.
        elapsed = self._seconds[Stage.PREPARE] + self._seconds[Stage.RUN] / self._run_count
        try:
            reply, value = self._worker.receive_reply(stage, timeout - elapsed)
        except BackendError as error:
            self._seconds[stage] += error.seconds
            if error.outcome is Outcome.TIMEOUT:
                error.message = f"no answer within {timeout:g} s"
            raise
        self._seconds[stage] += reply.seconds
        self.last_reply = reply
        self._is_model_loaded = isinstance(request, messages.Time) or not getattr(
            request, "is_last", True
        )
        return stage, reply, value

    def _discard_pending_replies(self) -> None:
        """Read and drop the pending replies, and release the model, for the next session."""
        while self._pending_requests and not self.is_stale:
            with suppress(BackendError):
                self._receive_reply()
        self._pending_requests.clear()
        self.release_model()

    def _check_placement(self, stage: Stage, placement: list[tuple[str, str, bool]]) -> None:
        """Store the nodes that ran on the CPU, and raise BackendError if that is a fallback.

        Only shape arithmetic may run on the CPU, and only if other nodes ran on the device.
        """
        cpu_nodes = [(name, op) for name, op, is_on_device in placement if not is_on_device]
        self._fallback = tuple(
            self._worker.secrets.redact(f"{op} {name}".strip()) for name, op in cpu_nodes
        )
        uses_device, fallback_ops = len(cpu_nodes) < len(placement), {op for _, op in cpu_nodes}
        if (cpu_nodes and uses_device) or not placement:
            # These import onnx, which most runs do not need.
            from onnx_matrix.cases.model_files import load_graph
            from onnx_matrix.execution.placement import find_cpu_fallback_ops, has_only_shape_ops

            model = load_graph(self._model)
            fallback_ops = find_cpu_fallback_ops(model, placement) if placement else fallback_ops
            uses_device = uses_device or has_only_shape_ops(model)
        if fallback_ops or not uses_device:
            ops = ", ".join(sorted(fallback_ops))
            message = (
                f"fell back to the CPU: {ops}" if fallback_ops else "no node ran on the device"
            )
            raise BackendError(Outcome.UNSUPPORTED, stage, message)


def get_named_inputs(data: DataSet) -> tuple[list[str] | None, list[Any]]:
    """Return the input names of `data`, or None if its inputs are positional, and the values."""
    overrides = data.overrides
    return (list(overrides), list(overrides.values())) if overrides else (None, data.inputs)


def count_bytes(value: Any) -> int:
    """Return the total size of the arrays in `value`, which may nest lists and dicts."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(map(count_bytes, items))
