"""Converts the cases that a worker wrote into one pack file."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

from onnx_matrix.cases.bundled import decode_regular_case
from onnx_matrix.cases.case import (
    MAX_SMALL_MODEL_NODES,
    Allowance,
    Case,
    Corpus,
    Cost,
    PackedSource,
)
from onnx_matrix.cases.content import BrokenCaseError, CaseData, DataSet, ModelFile
from onnx_matrix.cases.corpus_id import hash_built_in_case, hash_project_case
from onnx_matrix.cases.data_sets import read_data_sets, validate_data_set
from onnx_matrix.cases.metadata import read_metadata
from onnx_matrix.cases.model_files import read_graph
from onnx_matrix.cases.settings import Settings, read_settings
from onnx_matrix.protocol import wire
from onnx_matrix.protocol.data_files import read_bundle
from onnx_matrix.protocol.model_backend import get_required_inputs
from onnx_matrix.system.files import compute_file_digest

_MAX_PACKED_MODEL_BYTES = 1 << 22


def write_pack(
    suite: str, case_root: Path, pack_path: Path, corpus_id: str | None, is_built_in: bool
) -> Corpus:
    """Write the cases under `case_root` to `pack_path`, and return their index.

    If `corpus_id` is None, the id is computed from the cases.
    """
    cases: list[Case] = []
    subjects: dict[str, str] = {}
    corpus_digest = hashlib.sha256()
    hash_case = hash_built_in_case if is_built_in else hash_project_case
    with pack_path.open("wb") as pack_file:
        for case, content in _read_cases(suite, case_root):
            # An expanded case tests the operator whose function body it contains.
            subject = subjects.get(case.name.partition("_expanded")[0]) or case.metadata.subject
            subjects[case.name] = subject
            case = replace(case, metadata=replace(case.metadata, subject=subject))
            if corpus_id is None:
                corpus_digest.update(hash_case(case, content))
            if content:
                large_model_path = pack_path.with_name(f"{len(cases)}.onnx")
                frame, fingerprint = _encode_case(case, content, large_model_path)
                relative_path = f"{pack_path.parent.name}/{pack_path.name}"
                location = PackedSource(relative_path, pack_file.tell(), len(frame))
                cost = _estimate_cost(case, len(frame))
                case = replace(case, source=location, cost=cost, fingerprint=fingerprint)
                pack_file.write(frame)
            cases.append(case)
    return Corpus(corpus_id or f"rules {corpus_digest.hexdigest()[:8]}", cases)


def _encode_case(case: Case, content: CaseData, large_model_path: Path) -> tuple[bytes, str]:
    """Return the frame and the fingerprint of a case.

    A large model is moved to `large_model_path`, where the worker reads it directly.
    """
    values = [data_set[:2] for data_set in content.data_sets]
    digest = wire.hash_frame({"tolerance": [case.rtol, case.atol]}, values)
    model: bytes | str
    if isinstance(content.model, bytes):
        digest.update(model := content.model)
    else:
        model = Path(content.model.path).rename(large_model_path).name
        digest.update(bytes.fromhex(compute_file_digest(large_model_path)))
    frame = wire.encode({}, [model, content.output_names, content.data_sets])
    return frame, digest.hexdigest()[:12]


def _estimate_cost(case: Case, frame_size: int) -> Cost:
    """Return the scheduling cost of `case`, whose frame has `frame_size` bytes."""
    if not case.metadata.subject and case.metadata.nodes > MAX_SMALL_MODEL_NODES:
        return Cost.HEAVY
    return Cost.SMALL if frame_size < 2**20 else Cost.NORMAL


def _read_cases(suite: str, case_root: Path) -> Iterator[tuple[Case, CaseData | None]]:
    """Yield each case of `suite` under `case_root` with its data, in the order of their names."""
    bundle = read_bundle(case_root)
    for name in sorted({*bundle, *(path.name for path in case_root.glob("test_*"))}):
        files = bundle.pop(name, None)
        if files and (decoded := decode_regular_case(files)):
            case = Case(id=f"{suite}/{name}", suite=suite, metadata=read_metadata(decoded[0]))
            yield _assemble_case(case, files.model, *decoded)
        else:
            if files:
                files.write_directory(case_root / name)
            yield _read_case(suite, case_root / name)


def _read_case(suite: str, directory: Path) -> tuple[Case, CaseData | None]:
    """Return the case in `directory` and its data, which is None if the case is invalid."""
    case, model_path = Case(id=f"{suite}/{directory.name}", suite=suite), directory / "model.onnx"
    try:
        if not model_path.exists():
            raise BrokenCaseError("this onnx release ships no model for it")
        model = read_graph(model_path)
        case = replace(case, metadata=read_metadata(model))
        paths = sorted(directory.iterdir())
        for data_directory in filter(Path.is_dir, paths):
            if not (data_directory / "input_0.pb").exists():
                _write_ramp_inputs(model.graph, data_directory)
        data_sets = read_data_sets(model, model_path, paths, allows_mismatch=True)
    except BrokenCaseError as error:
        return replace(case, error_message=str(error)), None
    source = (
        ModelFile(str(model_path), has_external_data=False)
        if model_path.stat().st_size > _MAX_PACKED_MODEL_BYTES
        else model_path.read_bytes()
    )
    return _assemble_case(case, source, model, data_sets, read_settings(paths))


def _assemble_case(
    case: Case,
    source: bytes | ModelFile,
    model: onnx.ModelProto,
    data_sets: list[DataSet],
    settings: Settings,
) -> tuple[Case, CaseData]:
    """Return `case` with `settings`, and its data. `source` is the serialized `model`.

    The case gets an allowance if `data_sets` contradict the model's declarations.
    """
    if mismatch := next(
        filter(None, (validate_data_set(model.graph, data) for data in data_sets)), ""
    ):
        reason = f"The case contradicts itself: {mismatch}."
        case = replace(case, allowance=Allowance(reason=reason, other="declaration"))
    output_names = [output.name for output in model.graph.output]
    return settings.apply_to(case), CaseData(source, output_names, data_sets)


def _write_ramp_inputs(graph: onnx.GraphProto, data_directory: Path) -> None:
    """Write the linear ramps that onnx's runner feeds to the `real` models, which lack inputs."""
    for index, value in enumerate(get_required_inputs(graph)):
        shape = [dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim]
        ramp = np.arange(size := math.prod(shape)).reshape(shape) / size
        np.save(data_directory / f"input_{index}.npy", ramp.astype(np.float32))
