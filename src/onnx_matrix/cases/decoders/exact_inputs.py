"""Computes in float64 the inputs that depend on a model: greedy tokens, and an encoder's output.

Every backend then gets the same values. They are cached, since each takes whole runs of a model.
"""

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnx_matrix.cases import model_files
from onnx_matrix.cases.content import Array, DataSet
from onnx_matrix.cases.decoders.calls import get_links
from onnx_matrix.cases.decoders.graph_sizes import find_graph_sizes
from onnx_matrix.cases.decoders.interface import Decoder, Role, Size
from onnx_matrix.cases.decoders.modes import Mode
from onnx_matrix.cases.decoders.sequences import SHORT_SOURCE_LENGTH, SequenceValues, build_sequence
from onnx_matrix.protocol import wire
from onnx_matrix.protocol.model_backend import get_required_inputs
from onnx_matrix.reference.interpreter import Interpreter
from onnx_matrix.reference.simulation import Simulation
from onnx_matrix.system import cache
from onnx_matrix.system.files import read_bytes, write_atomically

_MIN_CACHED_MODEL_BYTES = 1 << 20


def compute_greedy_tokens(
    paths: Sequence[Path], decoder: Decoder, mode: Mode, values: SequenceValues
) -> dict[int, Array]:
    """Return the top token after each call of `mode`, by position, as far as it is computable.

    `paths` are the model and its external data. A decoder without tokens or logits has none.
    """
    if decoder.logits is None or not decoder.has_role(Role.TOKENS):
        return {}

    def build_calls(tokens: dict[int, Array]) -> list[DataSet]:
        return build_sequence(decoder, mode, values._replace(forced_tokens=tokens))

    unforced, names = build_calls({}), [item.name for item in decoder.inputs]
    arguments = [unforced[0].inputs, len(unforced), decoder.config.vocabulary_size]

    def generate_tokens() -> dict[int, Array]:
        interpreter = _load_interpreter(paths[0])
        tokens, state = dict[int, Array](), dict[int, Any]()
        for index in range(len(unforced) - 1):
            data = build_calls(tokens)[index]
            assert data.call and decoder.logits is not None
            inputs = zip(names, get_links(data).fill_inputs(data.inputs, state), strict=True)
            outputs = interpreter.compute_outputs(dict(inputs), Simulation())
            state, logits = get_links(data).advance_state(outputs, state), outputs[decoder.logits]
            rows = logits.reshape(data.call.batch_size, -1, logits.shape[-1])[:, -1]
            last_logits = rows[:, : decoder.config.vocabulary_size or None].astype(float)
            tokens[data.call.start + data.call.length] = last_logits.argmax(-1)
        return tokens

    return _compute_once(paths, arguments, generate_tokens)


def compute_encoder_outputs(path: Path, decoder: Decoder) -> dict[str, Array]:
    """Return the source of `decoder`, by input, from one random row on the encoder in `path`.

    Return an empty dict if the encoder cannot be computed, or its output does not fit.
    """
    (source,) = (item for item in decoder.inputs if item.role is Role.SOURCE)

    def encode_source() -> dict[str, Array]:
        model = model_files.read_graph(path)
        if any(Path(x).name != x for x in model_files.detach_external_data(model)):
            return {}  # Its external data is read only from the same directory.
        inputs = _make_encoder_inputs(model, decoder)
        output = _load_interpreter(path).compute_outputs(inputs, Simulation())[0]
        sizes = {Size.BATCH: 1, Size.SOURCE: decoder.source_length or output.shape[1]}
        shape = tuple(sizes[size] if isinstance(size, Size) else size for size in source.dims)
        return {source.name: output} if output.shape == shape else {}

    return _compute_once([path], [repr(source), decoder.source_length], encode_source)


def _make_encoder_inputs(model: onnx.ModelProto, decoder: Decoder) -> dict[str, Array]:
    """Return one row of random tokens or features for the encoder `model`, with a full mask."""
    inputs, random = {}, np.random.default_rng(0)
    for value in get_required_inputs(model.graph):
        tensor, length = value.type.tensor_type, decoder.source_length or SHORT_SOURCE_LENGTH
        shape = [1, *(max(0, dim.dim_value) or length for dim in tensor.shape.dim[1:])]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if "mask" in value.name:
            inputs[value.name] = np.ones(shape, dtype)
        elif dtype.kind in "iu":
            size = find_graph_sizes(model, decoder.config, value.name, "").vocabulary_size
            inputs[value.name] = random.integers(size, size=shape, dtype=dtype)
        else:
            inputs[value.name] = random.standard_normal(shape).astype(dtype)
    return inputs


def _load_interpreter(path: Path) -> Interpreter:
    model = onnx.load(path, "protobuf", load_external_data=False)
    return Interpreter(model, path.parent)


def _compute_once[Key](
    paths: Sequence[Path], arguments: list[Any], compute: Callable[[], dict[Key, Array]]
) -> dict[Key, Array]:
    """Return `compute()` for the model in `paths` and `arguments`, or an empty dict if it fails."""
    file_states = [(ascii(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    name = wire.hash_frame([compute.__name__, file_states], arguments).hexdigest()[:24]
    entry = cache.get_cache_directory() / "reference" / name
    with suppress(OSError, EOFError, pickle.UnpicklingError):  # It is computed again.
        return dict(pickle.loads(read_bytes(entry / "inputs")))
    try:
        values = compute()
    except MemoryError:
        raise
    except Exception:  # An invalid model may break any operator. The oracle reports that.
        return {}
    if sum(size for _, size, _ in file_states) >= _MIN_CACHED_MODEL_BYTES:
        with suppress(OSError):
            write_atomically(cache.claim_entry(entry) / "inputs", pickle.dumps(values))
    return values
