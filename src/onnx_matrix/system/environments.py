"""Virtualenvs and npm packages in the cache, keyed by requirements, source and interpreter."""

import functools
import hashlib
import json
import logging
import platform
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from onnx_matrix.system.cache import build_once, get_cache_directory
from onnx_matrix.system.direct_references import check_direct_references, pin_git_reference
from onnx_matrix.system.errors import RunError, UsageError
from onnx_matrix.system.files import compute_file_digest, format_path
from onnx_matrix.system.processes import run_tool
from onnx_matrix.system.python_versions import (
    create_virtualenv,
    resolve_python_request,
    restrict_to_wheel_versions,
)
from onnx_matrix.system.secrets import Secrets, shorten_locations
from onnx_matrix.system.snapshots import Snapshot
from onnx_matrix.system.source_builds import ensure_source_build
from onnx_matrix.system.text import print_notice
from onnx_matrix.system.uv import Uv
from onnx_matrix.system.versions import matches_specifier

logger = logging.getLogger(__name__)

_PYTHON_PATH = "bin/python"
_NO_WHEEL_ERROR = r"(\S+==\S+) has no wheels with a matching platform tag"


def ensure_environment(
    label: str, requirements: Sequence[str], pins: Sequence[str] = (), python: str = ""
) -> str:
    """Return the interpreter of an environment with `requirements`, installing it if needed."""
    return EnvironmentSpec(label, requirements, pins, python).ensure_installed()[0]


class EnvironmentSpec(NamedTuple):
    """The packages and Python version of a virtualenv. `label` names it in messages."""

    label: str
    requirements: Sequence[str]
    pins: Sequence[str] = ()  # The versions of transitive dependencies.
    python: str = ""  # A version specifier.
    drop_conflicting_pins: bool = False
    needs_gpu: bool = False
    build_requirements: Sequence[str] = ()
    system: Mapping[str, str] = {}  # See `check_system_packages`.

    def ensure_installed(
        self, snapshots: Sequence[Snapshot] = (), is_pinned: bool = False
    ) -> tuple[str, tuple[Snapshot, ...]]:
        """Install the environment if needed. Return its interpreter and the built snapshots.

        `snapshots` has one item for each directory among the requirements. See
        `ensure_source_build` for `is_pinned`.
        """
        requirements = list(map(pin_git_reference, self.requirements))
        python = restrict_to_wheel_versions(self.python, requirements)
        interpreter = resolve_python_request(python)
        uv = Uv.from_environment(self.needs_gpu)
        key_parts = [
            [interpreter, "" if interpreter == python else sys.version],
            sorted(map(_identify_requirement, requirements)),
            sorted(self.pins),
            uv.source_key,
            *self.build_requirements,
            *filter(None, [python]),
        ]
        key = hashlib.sha256(json.dumps(key_parts).encode()).hexdigest()[:16]
        install = functools.partial(self._replace(requirements=requirements)._install, uv, python)
        description = _format_environment(self.label, requirements)
        if snapshots:
            directory, built_snapshots = ensure_source_build(
                key, snapshots, install, _PYTHON_PATH, is_pinned, description
            )
            return str(directory / _PYTHON_PATH), built_snapshots
        directory = get_cache_directory() / "environments" / key
        build_once(directory, lambda path: install(path, {}), _PYTHON_PATH, description)
        return str(directory / _PYTHON_PATH), ()

    def _install(self, uv: Uv, python: str, directory: Path, copies: Mapping[str, Path]) -> None:
        """Create the virtualenv in `directory`, install its packages, and check them.

        `python` is a version specifier. `copies` maps each source tree to the copy to build.
        """
        label, pins = self.label, self.pins
        requirements = [str(copies.get(item, item)) for item in self.requirements]
        git_requirements = [item for item in requirements if "git+" in item]
        check_system_packages(label, self.system if copies or git_requirements else {})
        for item in git_requirements:
            logger.info("Building the source tree of %s", shorten_locations(Secrets().redact(item)))
        if copies:
            print_notice(f"Building {label} from {', '.join(copies)} (once for each change)")
        else:
            print_notice(f"Installing the environment of {label} (once)")
        requirements_file, pins_file = directory / "requirements.txt", directory / "pins.txt"
        pins_file.write_text("\n".join(pins))
        constraints = [] if self.drop_conflicting_pins else ["--constraints", str(pins_file)]
        # With --only-binary, uv reads a directory's metadata only if it is editable.
        requirements_file.write_text(
            "\n".join(
                f"--editable {_format_requirement(item)}"
                if Path(item) in copies.values()
                else _format_requirement(item)
                for item in requirements
                if "git+" not in item
            )
        )
        create_virtualenv(uv, directory, label, python, [str(requirements_file), *constraints])
        requirements_file.write_text("\n".join(map(_format_requirement, requirements)))

        def run_pip(subcommand: str, *arguments: str) -> None:
            """Run `uv pip` with `subcommand` in the virtualenv. Raise RunError if it fails."""
            command = [
                "pip",
                subcommand,
                "--quiet",
                "--python",
                str(directory / _PYTHON_PATH),
                *arguments,
            ]
            error_prefix = f"could not install the environment of {label}"
            if copies:
                error_prefix += " from a copy of its source, without the files that git ignores"
            try:
                uv.run(command, directory, error_prefix, requirements)
            except RunError as error:
                if not (match := re.search(_NO_WHEEL_ERROR, " ".join(str(error).split()))):
                    raise
                raise RunError(
                    f"{label} does not install on this machine ({platform.system()} "
                    f"{platform.machine()}): {match[1]} has no build for it. The other backends "
                    "do not need it. To test a build of your own, pass --python EXE."
                ) from error

        # uv's cache of builds is bypassed for a directory that is named on the command line.
        arguments = ["--no-editable", *map(str, copies.values())] if copies else []
        if self.build_requirements:
            run_pip("install", *self.build_requirements)
            checkouts = (_check_out_commit(item, directory / "source") for item in requirements)
            requirements_file.write_text("\n".join(map(_format_requirement, checkouts)))
            arguments += ["--no-build-isolation", "--constraints", str(pins_file)]
            run_pip("install", "--requirements", str(requirements_file), *arguments)
            shutil.rmtree(directory / "source", ignore_errors=True)
        elif self.drop_conflicting_pins:
            # uv keeps the versions that its output file already has, unless they conflict.
            run_pip("compile", str(requirements_file), "--output-file", str(pins_file))
            run_pip("install", "--requirements", str(pins_file), *arguments)
        else:
            run_pip("install", "--requirements", str(requirements_file), *constraints, *arguments)
        for file in (requirements_file, pins_file):
            file.unlink()  # A requirement's URL may contain a password.
        check_direct_references(label, directory, requirements)
        _check_installed_versions(
            label, directory, [*requirements, *([] if self.drop_conflicting_pins else pins)]
        )


def ensure_node_modules(label: str, packages: Sequence[str]) -> str:
    """Return a node_modules directory with `packages`, installing them if needed.

    The packages' install scripts are not run.
    """

    def install_packages(directory: Path) -> None:
        check_system_packages(label, {"npm": "npm"})
        print_notice(f"Installing the packages of {label} (once)")
        flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"]
        run_tool(
            ["npm", "install", *flags, "--prefix", str(directory), "--", *packages],
            f"could not install the packages of {label}",
        )

    key_parts = ["npm", *sorted(map(_identify_requirement, packages))]
    key = hashlib.sha256(json.dumps(key_parts).encode()).hexdigest()[:16]
    directory = get_cache_directory() / "environments" / key
    build_once(directory, install_packages, "node_modules", _format_environment(label, packages))
    return str(directory / "node_modules")


def _format_environment(label: str, requirements: Sequence[str]) -> str:
    """Return the description of an environment for the log, with secrets redacted."""
    names = shorten_locations(Secrets().redact(", ".join(requirements)))
    return f"the environment of {label} ({names})"


def parse_git_requirement(requirement: str) -> tuple[str, str, str] | None:
    """Return the package, repository and commit of a git `requirement`, or None without one."""
    match = re.fullmatch(r"(\S+?) ?@ git\+(\S+)@([0-9a-f]{40})", requirement)
    return (match[1], match[2], match[3]) if match else None


def _check_out_commit(requirement: str, directory: Path) -> str:
    """Check out the commit of `requirement` in `directory`, and return a requirement for it.

    Only that commit is fetched, with no submodules: uv would fetch the full history. A
    `requirement` that names no commit is returned unchanged.
    """
    if not (source := parse_git_requirement(requirement)):
        return requirement
    package, repository, commit = source
    print_notice(f"Building {package} from commit {commit[:10]}, which takes minutes")
    (tree := directory / package).mkdir(parents=True)
    for arguments in (
        ["init"],
        ["fetch", "--depth=1", "--", repository, commit],
        ["checkout", commit],
    ):
        run_tool(["git", "-C", str(tree), *arguments], f"could not get the source of {package}")
    return f"{package} @ {tree.as_uri()}"


def check_system_packages(label: str, system_packages: Mapping[str, str]) -> None:
    """Raise RunError if a program or file in `system_packages` is missing.

    `system_packages` maps a program's name or a file's absolute path to its Debian package.
    """
    if missing_packages := [
        package
        for item, package in system_packages.items()
        if not (Path(item).exists() if "/" in item else shutil.which(item))
    ]:
        raise RunError(
            f"{label} needs system packages that this machine lacks. On Debian or Ubuntu: "
            f"apt-get install {' '.join(dict.fromkeys(missing_packages))}"
        )


def find_unmet_requirements(
    requirements: Sequence[str], packages: Mapping[str, str]
) -> Iterator[str]:
    """Yield a message for each version in `packages`, by name, that violates `requirements`."""
    for requirement in (Requirement(text) for text in requirements if not Path(text).is_absolute()):
        version = packages.get(canonicalize_name(requirement.name))
        if (
            version
            and not requirement.marker
            and not matches_specifier(version, str(requirement.specifier))
        ):
            yield f"{requirement.name} {version}, and not {requirement.name}{requirement.specifier}"


def _check_installed_versions(label: str, directory: Path, requirements: Sequence[str]) -> None:
    """Raise RunError if a package in the virtualenv `directory` violates `requirements`.

    uv's user-level or system-level settings can override a requirement.
    """
    names = (
        path.stem.rpartition("-") for path in directory.glob("lib/*/site-packages/*.dist-info")
    )
    packages = {str(canonicalize_name(name)): version for name, _, version in names}
    if mismatch := next(find_unmet_requirements(requirements, packages), ""):
        raise RunError(
            f"for {label}, uv installed {mismatch}. Remove the override from uv's settings."
        )


def _format_requirement(requirement: str) -> str:
    """Return `requirement` as a line of a requirements file, in which a path is a file URL."""
    return Path(requirement).as_uri() if Path(requirement).is_absolute() else requirement


def _identify_requirement(requirement: str) -> str:
    """Return the part of a cache key for `requirement`. Raise UsageError for a missing path.

    A local file is identified by its digest, since a wheel can be rebuilt under the same name.
    """
    path = Path(requirement)
    if not path.is_absolute():
        return requirement
    if not path.exists():
        raise UsageError(f"{shorten_locations(format_path(path))}: no such file")
    return requirement if path.is_dir() else compute_file_digest(path)
