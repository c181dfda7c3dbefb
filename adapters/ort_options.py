"""Validates and converts ONNX Runtime's options. The runtime ignores most unknown names."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import onnxruntime as ort
import ort_config_keys
from model_backend import OptionError, require_choice

# These parse "true" and "false". The other providers, and `session_config`, parse "1" and "0".
_PROVIDERS_WITH_WORD_BOOLEANS = re.compile(r"(OpenVINO|Tensorrt|ACL|Dml)ExecutionProvider")
_CONFIG_KEY = rb"(?:session|optimization|mlas|ep)\.[\w.]+(?=\0)"
_COMPOSED_OPTIMIZER_NAME = re.compile(
    r"Level\d_RuleBasedTransformer|TransposeOptimizer_\w+ExecutionProvider"
)


def get_optimization_level(name: str) -> Any:
    """Return the GraphOptimizationLevel for `name`, or raise OptionError."""
    levels = {
        "none" if key == "ORT_DISABLE_ALL" else key.rpartition("_")[2].lower(): level
        for key, level in ort.GraphOptimizationLevel.__members__.items()
    }
    require_choice("optimization", name.lower(), levels)
    return levels[name.lower()]


def format_values(table: dict[str, Any], provider: str = "") -> dict[str, str]:
    """Return `session_config`, or the options of `provider`, as strings that ORT parses."""
    boolean_strings = (
        ("false", "true") if _PROVIDERS_WITH_WORD_BOOLEANS.fullmatch(provider) else ("0", "1")
    )
    return {
        key: boolean_strings[value] if isinstance(value, bool) else str(value)
        for key, value in table.items()
    }


def check_session_config(config: dict[str, Any]) -> None:
    """Raise OptionError for a key or a value of `config` that ONNX Runtime would ignore."""
    for key, value in config.items():
        if isinstance(value, dict):
            example = ".".join([key, *list(value)[:1]])
            raise OptionError(f'session_config: put a key with dots in quotes, as in "{example}"')
        # "ep.PROVIDER.KEY" belongs to a provider, which may be a plugin or compose its key names.
        if re.match(r"ep\.\w+\.", key):
            continue
        if key not in ort_config_keys.NAMES:
            known_keys = {*ort_config_keys.NAMES, *_find_library_strings(_CONFIG_KEY)}
            require_choice("session_config key", key, known_keys)
        if isinstance(value, str) and value.lower() in ("true", "false"):
            raise OptionError(
                f'session_config: ONNX Runtime ignores "{value}" for "{key}". Use 1 or 0.'
            )


def check_provider_options(provider: str, provider_options: dict[str, Any]) -> None:
    """Raise OptionError if `provider_options` are set for the CPU provider, which has none."""
    if provider == "CPUExecutionProvider" and provider_options:
        raise OptionError(f'{provider} has no provider_options, such as "{min(provider_options)}"')


def check_optimizer_names(names: list[Any], known_names: list[str]) -> None:
    """Raise OptionError if one of `names` is neither in `known_names` nor in the library."""
    for name in map(str, names):
        if name in known_names or _COMPOSED_OPTIMIZER_NAME.fullmatch(name):
            continue
        if not _find_library_strings(b"\0" + re.escape(name.encode()) + b"\0"):
            require_choice("optimizer in disabled_optimizers", name, known_names)


@functools.cache
def _find_library_strings(pattern: bytes) -> set[str]:
    """Return the matches of `pattern` in ONNX Runtime's native library.

    A newer or custom build may have more names than this adapter lists.
    """
    paths = Path(ort.__file__).with_name("capi").glob("*onnxruntime_pybind11_state*")
    return {match.decode() for path in paths for match in re.findall(pattern, path.read_bytes())}
