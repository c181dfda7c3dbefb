"""Choose the Python version of an environment. A release has wheels for only some versions."""

import platform
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from packaging.specifiers import SpecifierSet

from onnx_matrix.system.errors import RunError
from onnx_matrix.system.uv import Uv

_HOST_MINOR_VERSION = sys.version_info.minor
# The versions that a worker supports, in order of preference.
PYTHON_VERSIONS = tuple(
    f"3.{minor}" for minor in (*range(_HOST_MINOR_VERSION, 8, -1), _HOST_MINOR_VERSION + 1)
)
_PYTHON_MISMATCH_ERROR = re.compile(
    r"Python\s+(ABI|implementation|version)\s+tag|(requires|depends\s+on)\s+Python"
)


def resolve_python_request(specifier: str) -> str:
    """Return the path of this interpreter if it matches `specifier`, or else `specifier`.

    Either is a value for uv's --python option.
    """
    is_match = SpecifierSet(specifier).contains(platform.python_version(), prereleases=True)
    return str(Path(sys.executable).resolve()) if is_match else specifier


def restrict_to_wheel_versions(specifier: str, requirements: Sequence[str]) -> str:
    """Return `specifier`, restricted to the Python version of any wheel in `requirements`.

    uv does not use the version tag of a local wheel to choose an interpreter.
    """
    tags = (re.search(r"-cp3(\d+)-cp3\1-[^-]+\.whl$", item) for item in requirements)
    return ",".join(filter(None, [specifier, *(f"==3.{tag[1]}.*" for tag in tags if tag)]))


def create_virtualenv(
    uv: Uv, directory: Path, label: str, specifier: str, resolver_arguments: Sequence[str]
) -> None:
    """Create a virtualenv in `directory`, with a Python version that matches `specifier`.

    Prefer a version that has a wheel of every package, and among those an installed one.
    `resolver_arguments` names the requirements and constraints files for `uv pip compile`.
    """

    def run_uv_venv(requested: str, *options: str) -> None:
        """Run `uv venv` for the version specifier `requested`."""
        command = ["venv", "--quiet", "--no-project", "--allow-existing", *options]
        uv.run(
            [*command, "--python", resolve_python_request(requested), str(directory)],
            directory,
            f"{label} needs Python {requested}. Install it, or pass --python EXE",
        )

    # If no version has every wheel, a package must be built, or installation reports the error.
    for wheels_only in (True, False):
        missing_versions = []
        for requested in _find_compatible_versions(
            uv, directory, specifier, resolver_arguments, wheels_only
        ):
            with suppress(RunError):
                return run_uv_venv(requested, "--no-python-downloads")
            missing_versions.append(requested)
        if missing_versions:
            return run_uv_venv(missing_versions[0])
    return run_uv_venv(specifier)


def _find_compatible_versions(
    uv: Uv, directory: Path, specifier: str, resolver_arguments: Sequence[str], wheels_only: bool
) -> Iterator[str]:
    """Yield a specifier for each Python version for which the packages resolve to wheels.

    Without `wheels_only`, yield each version that is not itself the cause of a failure to resolve.
    """
    allowed_versions = SpecifierSet(specifier)
    command = ["pip", "compile", "--quiet", "--python", sys.executable, *resolver_arguments]
    command += ["--only-binary=:all:"] if wheels_only else []
    for version in PYTHON_VERSIONS:
        if not (allowed_versions.contains(version) or allowed_versions.contains(f"{version}.99")):
            continue
        try:
            uv.run([*command, "--python-version", version], directory, "")
        except RunError as error:
            if wheels_only and "Failed to fetch" in str(error):
                return  # The index is unreachable for the other versions too.
            if wheels_only or _PYTHON_MISMATCH_ERROR.search(str(error)):
                continue
        yield str(allowed_versions & f"=={version}.*")
