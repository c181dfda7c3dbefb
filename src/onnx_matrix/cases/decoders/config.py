"""Reads what genai_config.json and config.json say about a decoder."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from onnx_matrix.cases.content import BrokenCaseError

# Takes a path relative to the model's directory. It returns None if there is no such file.
type FindFile = Callable[[str], Path | None]


class DecoderConfig(NamedTuple):
    """The sizes of a decoder, each 0 if it is unknown, and the names of its inputs and outputs."""

    head_size: int = 0
    head_count: int = 0  # Of the cache.
    hidden_size: int = 0
    vocabulary_size: int = 0
    position_count: int = 0
    source_length: int = 0  # Of the encoder's output.
    # By onnxruntime-genai's key, such as "input_ids". "%d" stands for a layer's index.
    names: dict[str, str] = {}
    encoder_file: str = ""


def read_config(find_file: FindFile) -> DecoderConfig:
    """Return the configuration beside a model. Raise BrokenCaseError if a file is not JSON."""
    genai = _get_table(_read_table(find_file, "genai_config.json"), "model")
    decoder, encoder = _get_table(genai, "decoder"), _get_table(genai, "encoder")
    general = _read_table(find_file, "config.json")
    tables = (decoder, genai, _get_table(general, "text_config"), general)

    def find_size(*keys: str) -> int:
        values = (table.get(key) for table in tables for key in keys)
        return next((value for value in values if type(value) is int and value > 0), 0)

    hidden_size = find_size("hidden_size", "n_embd", "d_model")
    query_head_count = find_size(
        "num_attention_heads", "decoder_attention_heads", "n_head", "num_heads"
    )
    names = _get_table(decoder, "inputs") | _get_table(decoder, "outputs")
    return DecoderConfig(
        find_size("head_size", "head_dim", "d_kv")
        or (query_head_count and hidden_size // query_head_count),
        find_size("num_key_value_heads") or query_head_count,
        hidden_size,
        find_size("vocab_size"),
        find_size(
            "context_length", "max_target_positions", "max_position_embeddings", "n_positions"
        ),
        find_size("max_source_positions"),
        {key: name for key, name in names.items() if isinstance(name, str)},
        Path(str(encoder.get("filename", ""))).name,
    )


def _read_table(find_file: FindFile, name: str) -> dict[str, Any]:
    """Return the JSON object in the file `name`, or an empty one if there is no such file."""
    if not (path := find_file(name)):
        return {}
    try:
        table = json.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise BrokenCaseError(f"{name} is not valid JSON: {error}") from error
    return table if isinstance(table, dict) else {}


def _get_table(table: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := table.get(key), dict) else {}
