"""Tests a quantized model one segment at a time, on the backend's own intermediate tensors."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnx_matrix.cases.case import OutputRule
from onnx_matrix.cases.content import CaseData, DataSet, ModelFile, Outputs
from onnx_matrix.cases.decoders.calls import isolate_calls
from onnx_matrix.comparison.degenerate_outputs import iterate_leaves
from onnx_matrix.comparison.noise_estimation import assume_noise
from onnx_matrix.comparison.outputs import (
    UNEXPLAINED_REASONS,
    compare_outputs,
    has_owner_rule,
    list_unexplained_outputs,
    normalize_output,
)
from onnx_matrix.comparison.tensors import ComparisonOptions
from onnx_matrix.comparison.values import compare_output, convert_map_values
from onnx_matrix.oracles.answer import ExactAnswer
from onnx_matrix.oracles.branches import inline_branch, make_names_unique
from onnx_matrix.oracles.cuts import CutForm, merge_forms
from onnx_matrix.oracles.exact import Reference, can_refine_noise, get_max_element_count
from onnx_matrix.oracles.exact_cache import ExactCache
from onnx_matrix.oracles.local_functions import inline_quantized_functions
from onnx_matrix.oracles.oracle import Probe, ProbeResult, Segments
from onnx_matrix.oracles.probe_models import Tap, copy_external_data, list_probe_taps, write_probe
from onnx_matrix.oracles.segments import (
    describe_segment,
    find_cuts,
    find_quantized_branch,
)
from onnx_matrix.protocol import wire
from onnx_matrix.records.result import UnverifiedReason
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.interpreter import Interpreter

# The data sets of a batch share one preparation of a probe. Its outputs have at most this many
# elements for all of them, which bounds the memory.
_MAX_BATCH_ELEMENTS = 1 << 23


def iterate_probes(
    answer: ExactAnswer, outputs: Outputs, get_directory: Callable[[], Path]
) -> Iterator[Iterator[Probe]]:
    """Yield the probes for each batch of data sets, for which a backend has returned `outputs`.

    Each probe's file in `get_directory()` replaces the previous one's. Raise UndefinedError if the
    reference cannot compute a segment.
    """
    content = answer.reference.content
    whole = answer.reference.replace_data_sets(isolate_calls(content.data_sets, outputs))

    @functools.cache
    def get_model_file() -> ModelFile:
        path = get_directory() / "model" / "segments.onnx"
        path.parent.mkdir()
        return ModelFile(os.fspath(path), copy_external_data(content.model, path.parent))

    # Most faults show on the first data set or on the last, which has a batch or a length of 1 if
    # it is generated. So those come first, and the pin of a mismatch on them covers no others.
    ends, others = sorted({0, len(outputs) - 1}), list(range(1, len(outputs) - 1))
    interpreter = inline_quantized_functions(answer.reference)
    leading = [[index] for index in ends] if find_quantized_branch(interpreter.graph) else [ends]
    verified_taps = set[tuple[str, ...]]()
    for group in filter(None, [*leading, others]):
        for inlined, indices in _inline_branches(whole, interpreter, group):
            reference = _select_data_sets(whole, inlined, indices)
            if not (cuts := find_cuts(inlined.graph, whole.case)):
                continue
            forms = dict(zip(indices, reference.measure_cuts(cuts), strict=True))
            sizes = {index: _count_elements(forms[index], outputs[index]) for index in indices}
            is_leading = group is not others
            for batch in [indices] if is_leading else _split_into_batches(sizes):
                reference = _select_data_sets(whole, inlined, batch)
                model = _ProbedModel(answer, reference, batch, outputs, is_leading)
                batch_forms = merge_forms([forms[index] for index in batch])
                yield model.iterate_probes(batch_forms, verified_taps, get_model_file)


def _select_data_sets(whole: Reference, interpreter: Interpreter, indices: list[int]) -> Reference:
    """Return the reference of the model of `interpreter`, for the data sets at `indices`."""
    reference = whole.replace_data_sets([whole.content.data_sets[index] for index in indices])
    reference.interpreter = interpreter
    return reference


def _inline_branches(
    whole: Reference, interpreter: Interpreter, indices: list[int]
) -> Iterator[tuple[Interpreter, list[int]]]:
    """Yield each interpreter with the taken branch in place of each quantized If, and its indices.

    Those are the `indices` whose data sets in `whole` take these branches. Its names are unique.
    """
    if not (node := find_quantized_branch(interpreter.graph)):
        model = make_names_unique(interpreter.model)
        yield interpreter if model is interpreter.model else whole.make_interpreter(model), indices
        return
    groups: dict[bool, list[int]] = {}
    for index in indices:
        inputs = whole.name_inputs(whole.content.data_sets[index])
        condition = interpreter.compute_value(node.inputs[0], inputs).item()
        groups.setdefault(condition, []).append(index)
    for condition, group in groups.items():
        model = inline_branch(interpreter.model, next(filter(None, node.outputs)), condition)
        yield from _inline_branches(whole, whole.make_interpreter(model), group)


def _count_elements(forms: dict[str, CutForm], outputs: list[Any]) -> int:
    """Return the size of a probe's outputs for one data set: the cuts in `forms`, and `outputs`."""
    counts = [form.element_count for form in forms.values()]
    return sum(counts) + sum(map(np.size, iterate_leaves(outputs)))


def _split_into_batches(sizes: dict[int, int]) -> list[list[int]]:
    """Return the keys of `sizes` in batches, each within _MAX_BATCH_ELEMENTS or of one key."""
    batches, total = list[list[int]](), 0
    for index, size in sizes.items():
        total += size
        if not batches or total > _MAX_BATCH_ELEMENTS:
            batches.append([])
            total = size
        batches[-1].append(index)
    return batches


class _ProbedModel:
    """The model of `reference`, which has the data sets of `answer` at `indices`.

    `outputs` are what the backend has returned for all those of `answer`. The cache gets the
    verdict of a probe that is right, and with `caches_tensors` the large results of the reference.
    """

    def __init__(
        self,
        answer: ExactAnswer,
        reference: Reference,
        indices: list[int],
        outputs: Outputs,
        caches_tensors: bool,
    ) -> None:
        self._answer, self._reference, self._case = answer, reference, reference.case
        self._indices, self._outputs = indices, [outputs[index] for index in indices]
        self._caches_tensors = caches_tensors
        self._unverified = set(range(len(indices)))  # By their position in `indices`.

    def iterate_probes(
        self,
        forms: dict[str, CutForm],
        verified_taps: set[tuple[str, ...]],
        get_model_file: Callable[[], ModelFile],
    ) -> Iterator[Probe]:
        """Yield each probe of the cuts in `forms`, after writing it to `get_model_file()`.

        `verified_taps` has the tap names of each probe that has verified a batch. Those come first.
        """
        interpreter = self._reference.interpreter
        data_sets = [data._replace(outputs=None) for data in self._reference.content.data_sets]
        probes = {
            tuple(tap.name for tap in taps): taps
            for taps in list_probe_taps(interpreter.graph, forms)
        }

        def check_outputs(key: tuple[str, ...], names: list[str], outputs: Outputs) -> ProbeResult:
            result = self._check_outputs(probes[key], names, outputs)
            if result.is_reproduced:
                verified_taps.add(key)
            return result

        for key in sorted(probes, key=lambda key: key not in verified_taps):
            streams = [forms[tap.cut] for tap in probes[key] if tap.is_stream]
            if sum(form.element_count for form in streams) > get_max_element_count():
                raise UndefinedError("needs more memory than this machine has, for all iterations")
            names = write_probe(interpreter.model, probes[key], Path(get_model_file().path))
            content = CaseData(get_model_file(), names, data_sets)
            yield Probe(content, functools.partial(check_outputs, key, names))

    def _check_outputs(self, taps: list[Tap], names: list[str], outputs: Outputs) -> ProbeResult:
        """Return the result of the probe with `taps`, from its `outputs`, which have `names`."""
        cache, kind = (
            ExactCache(self._case, self._reference.content),
            self._hash_probe(names, outputs),
        )
        if (reproduced := cache.load_run(kind, 0)) is None:
            start_time = time.monotonic()
            segments = self._make_segments(taps, names, outputs)
            reproduced = self._find_reproduced(segments.content, outputs)
            comparison = segments.comparison
            if comparison.differences or comparison.unverified_reason in UNEXPLAINED_REASONS:
                return ProbeResult(self._unverified <= reproduced, segments)
            if not self._reference.delegated_ops:
                cache.store_runs(kind, {0: reproduced}, time.monotonic() - start_time)
        self._unverified -= reproduced
        return ProbeResult(not self._unverified, None)

    def _hash_probe(self, names: list[str], outputs: Outputs) -> str:
        """Return a digest of what decides a probe's result, besides the model and its rules."""
        data_sets = self._reference.content.data_sets
        exact_outputs = [self._answer.outputs[index] for index in self._indices]
        exempt = [list(self._answer.content.data_sets[index].allowed) for index in self._indices]
        header = [names, exempt, self._case.precision, len(self._answer.outputs)]
        inputs = [data.overrides or data.inputs for data in data_sets]
        values = [inputs, outputs, self._outputs, exact_outputs]
        return f"probe {wire.hash_frame(header, values).hexdigest()}"

    def _make_segments(self, taps: list[Tap], names: list[str], outputs: Outputs) -> Segments:
        """Return the segments of the probe with `taps`, from its `outputs`, which have `names`."""
        reference, own_names = self._reference, self._reference.content.output_names
        cuts = [
            {tap.cut: tap.read_value(row[names.index(tap.output_name)]) for tap in taps}
            for row in outputs
        ]
        stream_names = [tap.cut for tap in taps if tap.is_stream]
        runs = reference.simulate_segments(cuts, stream_names, self._caches_tensors)
        for values, run in zip(cuts, runs, strict=True):
            for name in stream_names:  # No backend is held to the shape of an empty scan output.
                exact = run.values[name]
                values[name] = values[name].reshape(exact.shape) if exact.size else exact
        names = [*own_names, *cuts[0]]
        ignored: dict[int, Any] = {
            index: {"is_unknown": True}
            for index, name in enumerate(own_names)
            if has_owner_rule(self._case, name)
        }
        data_sets = [
            data._replace(
                outputs=[run.values[name] for name in names],
                allowed=self._answer.content.data_sets[index].allowed | ignored,
                noise=run.list_noise(names),
            )
            for index, data, run in zip(
                self._indices, reference.content.data_sets, runs, strict=True
            )
        ]
        content = reference.content._replace(output_names=names, data_sets=data_sets)
        rows = [[*row[: len(own_names)], *x.values()] for row, x in zip(outputs, cuts, strict=True)]
        count = len(self._answer.outputs)
        comparison = compare_outputs(rows, self._case, content, data_set_count=count)
        is_unexplained = (
            not comparison.differences and comparison.unverified_reason in UNEXPLAINED_REASONS
        )
        if is_unexplained and (refined := self._refine_noise(content, rows, cuts, stream_names)):
            data_sets = [refined.get(index, data) for index, data in enumerate(data_sets)]
            content = content._replace(data_sets=data_sets)
            comparison = compare_outputs(rows, self._case, content, data_set_count=count)
        # No mask applies to a cut tensor, in which a backend may leave the padding uncomputed.
        may_be_padding = all(
            item.output not in own_names and self._has_padding(data_sets[item.data_set])
            for item in comparison.differences
        )
        return Segments(
            content,
            rows,
            comparison,
            self._indices,
            list(runs[0].values),
            functools.partial(describe_segment, reference.interpreter.model.graph, list(cuts[0])),
            1 in self._answer.reference.open_points.values(),
            may_be_padding,
        )

    def _refine_noise(
        self, content: CaseData, rows: Outputs, cuts: list[dict[str, Any]], stream_names: list[str]
    ) -> dict[int, DataSet]:
        """Return by index each data set whose noise does not explain `rows`, with more samples.

        Among millions of elements, a few samples underestimate the noise of some. `content` has the
        segments, and `cuts` and `stream_names` are as in `simulate_segments`.
        """
        names, count, refined = content.output_names, len(self._answer.outputs), {}
        for index, (row, data) in enumerate(zip(rows, content.data_sets, strict=True)):
            unexplained = list_unexplained_outputs(row, self._case, names, data, count)
            exact = dict(zip(names, data.outputs or (), strict=True))
            leaves = iterate_leaves([exact[name] for name in unexplained])
            if unexplained and can_refine_noise(sum(np.asarray(x).nbytes for x in leaves)):
                noise = self._reference.refine_segments(cuts, stream_names, index, unexplained)
                refined[index] = data._replace(
                    noise=[*map(noise.get, names, data.noise or (), strict=True)]
                )
        return refined

    def _has_padding(self, data: DataSet) -> bool:
        """Return whether the `mask` of some output marks a position of `data` as padding."""
        indices = {rule.mask_input for rule in self._case.outputs.values()}
        return not all(np.all(data.inputs[index]) for index in indices if index is not None)

    def _find_reproduced(self, content: CaseData, outputs: Outputs) -> set[int]:
        """Return the positions of the data sets on which a probe stands for the model.

        `content` has the noise of its segments, and `outputs` are what the backend has returned.
        """
        rows = zip(content.data_sets, self._outputs, convert_map_values(outputs), strict=True)
        return {
            position
            for position, (data, model_row, probe_row) in enumerate(rows)
            if self._is_reproduced(data, model_row, probe_row)
            or self._is_nearly_exact(data, position)
        }

    def _is_nearly_exact(self, data: DataSet, position: int) -> bool:
        """Return whether the model's outputs at `position` are exact, but for the noise in `data`.

        That is a last segment's. No error is amplified then, as when a runtime multiplies
        dequantized weights in floats.
        """
        data = data._replace(outputs=self._answer.outputs[self._indices[position]])
        comparison = compare_outputs(
            [self._outputs[position]],
            self._case,
            self._reference.content._replace(data_sets=[data]),
            data_set_count=len(self._answer.outputs),
        )
        is_faint = comparison.unverified_reason is UnverifiedReason.BELOW_NOISE_FLOOR
        # The whole model's comparison requires another data set to be above the noise floor.
        return comparison.is_match or (is_faint and not comparison.differences)

    def _is_reproduced(self, data: DataSet, model_row: list[Any], probe_row: list[Any]) -> bool:
        """Return whether the model's outputs for `data` are the probe's, but for float rounding."""
        for index, name in enumerate(self._reference.content.output_names):
            if index in data.allowed:
                continue
            rule = self._case.outputs.get(name, OutputRule())
            actual, expected = (
                normalize_output(row[index], probe_row[index], rule, data)
                for row in (model_row, probe_row)
            )
            noise = assume_noise(expected, self._case.precision or rule.precision)
            comparison = compare_output(actual, expected, ComparisonOptions(noise))
            if comparison.differences or comparison.unverified_reason is UnverifiedReason.NOISE:
                return False
        return True
