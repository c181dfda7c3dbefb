"""Run uv with the user's package index settings, and without their other settings."""

import os
import re
import threading
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from uv import find_uv_bin

from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import format_path, read_text
from onnx_matrix.system.processes import get_isolated_variables, run_tool
from onnx_matrix.system.secrets import Secrets

# The settings that select the build of a package, and those that only say how to fetch it.
_SOURCE_KEYS = (
    *("index", "index-url", "extra-index-url", "find-links", "no-index", "index-strategy"),
    *("proxy-index", "torch-backend", "config-settings", "config-settings-package"),
    *("extra-build-dependencies", "extra-build-variables"),
)
_ACCESS_KEYS = (
    *("keyring-provider", "native-tls", "system-certs", "tls-ca-store", "allow-insecure-host"),
    *("offline", "http-proxy", "https-proxy", "no-proxy", "preview", "preview-features"),
    *("cache-dir", "no-cache", "link-mode"),
    *("concurrent-builds", "concurrent-downloads", "concurrent-installs"),
    *("python-downloads", "python-preference", "python-downloads-json-url"),
    *("python-install-mirror", "pypy-install-mirror"),
)
_PATH_KEYS = {
    *("index-url", "extra-index-url", "find-links", "url", "cache-dir"),
    "python-downloads-json-url",
}
_SOURCE_VARIABLES = (
    *("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS"),
    *("UV_INDEX_STRATEGY", "UV_TORCH_BACKEND", "UV_CONFIG_FILE", "UV_EXCLUDE_NEWER"),
)
# These would install something other than what a backend's requirements say.
_OVERRIDING_VARIABLES = ("UV_OVERRIDE", "UV_CONSTRAINT", "UV_EXCLUDE", "UV_RESOLUTION")
# find_uv_bin initializes sysconfig's cache, which is not thread-safe.
_SYSCONFIG_LOCK = threading.Lock()


class Uv(NamedTuple):
    """The settings and environment variables with which uv runs.

    Projects share environments, so one project's overrides are excluded.
    """

    settings: dict[str, Any]
    variables: dict[str, str]

    @classmethod
    def from_environment(cls, needs_gpu: bool = False) -> Uv:
        """Return the configuration from the working directory and `os.environ`.

        With `needs_gpu`, drop any setting that selects PyTorch's CPU build.
        """
        variables = {
            name: value
            for name, value in get_isolated_variables().items()
            if name not in _OVERRIDING_VARIABLES
        }
        settings = {} if os.environ.get("UV_NO_CONFIG") else _read_project_settings()
        if needs_gpu and variables.get("UV_TORCH_BACKEND") == "cpu":
            del variables["UV_TORCH_BACKEND"]
        for table in (settings, settings.get("pip", {})):
            if needs_gpu and table.get("torch-backend") == "cpu":
                del table["torch-backend"]
        return cls(settings, variables)

    @property
    def source_key(self) -> str:
        """The settings that select a package's build, without credentials, which can rotate."""
        tables = (self.settings, self.settings.get("pip", {}))
        source_settings = [
            {key: table[key] for key in _SOURCE_KEYS if key in table} for table in tables
        ]
        text = repr(
            [*source_settings, *(self.variables.get(name, "") for name in _SOURCE_VARIABLES)]
        )
        return re.sub(r"://[^\s/]*@", "://", text)

    def run(
        self, arguments: Sequence[str], directory: Path, error_prefix: str, requirements: Any = None
    ) -> str:
        """Run uv with `arguments`, and return its output. See `run_tool` for `error_prefix`.

        The settings are written temporarily to `directory`, a cache entry, which uv treats as the
        project. Credentials in them and in `requirements` are redacted in errors and in the log.
        """
        import tomlkit  # Deferred, to keep start-up fast.

        (file := directory / "uv.toml").write_text(tomlkit.dumps(self.settings), encoding="utf-8")
        command = [_find_executable(), "--color=never", "--project", str(directory), *arguments]
        secrets = Secrets(settings=[self.settings, requirements])
        try:
            return run_tool(command, error_prefix, self.variables, secrets)
        finally:
            file.unlink()


def _find_executable() -> str:
    """Return the path of the uv executable."""
    with _SYSCONFIG_LOCK:
        return find_uv_bin()


def _read_project_settings() -> dict[str, Any]:
    """Return the filtered settings of the nearest uv.toml, or pyproject.toml with `[tool.uv]`."""
    for directory in (Path.cwd(), *Path.cwd().parents):
        for file in filter(Path.is_file, (directory / "uv.toml", directory / "pyproject.toml")):
            try:
                table = tomllib.loads(read_text(file))
            except (tomllib.TOMLDecodeError, UsageError) as error:
                if file.name == "uv.toml":
                    raise UsageError(f"{format_path(file)}: not valid TOML: {error}") from error
                continue  # uv skips such a pyproject.toml too.
            tools = table.get("tool")
            settings = (
                table if file.name == "uv.toml" else isinstance(tools, dict) and tools.get("uv")
            )
            if isinstance(settings, dict):
                return _filter_settings(settings, directory)
    return {}


def _filter_settings(table: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return the index and network settings in `table`, with paths resolved from `directory`."""
    settings = {
        key: _resolve_paths(table[key], key, directory)
        for key in (*_SOURCE_KEYS, *_ACCESS_KEYS)
        if key in table
    }
    return settings | (
        {"pip": _filter_settings(table["pip"], directory)}
        if isinstance(table.get("pip"), dict)
        else {}
    )


def _resolve_paths(value: Any, key: str, directory: Path) -> Any:
    """Return `value`, of the setting `key`, with each path resolved from `directory`."""
    if isinstance(value, list):
        return [_resolve_paths(item, key, directory) for item in value]
    if isinstance(value, dict):
        return {name: _resolve_paths(item, name, directory) for name, item in value.items()}
    is_path = key in _PATH_KEYS and isinstance(value, str) and "://" not in value
    return str(directory / value) if is_path else value
