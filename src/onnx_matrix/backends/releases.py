"""Select another build of a runtime: `NAME@1.28.0`, `NAME@to.whl` or `NAME@./tree#REV`."""

import re
from pathlib import Path

import msgspec
from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from onnx_matrix.backends.backend import Backend
from onnx_matrix.config import toml
from onnx_matrix.system.environments import parse_git_requirement
from onnx_matrix.system.errors import RunError, UsageError
from onnx_matrix.system.files import format_path
from onnx_matrix.system.secrets import shorten_locations
from onnx_matrix.system.source_files import run_git
from onnx_matrix.system.versions import matches_specifier


def select_release(backend: Backend, release: str) -> Backend:
    """Return `backend` with its runtime replaced by `release`: a version, wheel or checkout.

    Raise UsageError if `release` is none of those, or `backend` has no `package`.
    """
    if "://" in release:
        raise UsageError(
            f'{backend.name}: "@" takes no URL. Download the wheel, and give its path.'
        )
    backend = msgspec.structs.replace(backend, snapshots=())
    if backend.is_from_npm:
        packages = (
            f"{backend.package}@{release}" if f"{item}@".startswith(f"{backend.package}@") else item
            for item in backend.npm
        )
        if not re.fullmatch(r"\d[\w.-]*", release):
            raise UsageError(f'{backend.name}@{release}: after "@" comes a version')
        return msgspec.structs.replace(
            backend, name=f"{backend.name}@{release}", npm=tuple(packages)
        )
    if not backend.package:
        raise UsageError(f"{backend.name} has no other releases until its key `package` names one")
    package = canonicalize_name(backend.package)
    # If no requirement names the runtime, a directory with no project name is assumed to be it.
    runtime_requirements = [
        item for item in backend.requirements if _get_distribution_name(item) == package
    ] or [item for item in backend.requirements if not _get_distribution_name(item)]
    other_requirements = [item for item in backend.requirements if item not in runtime_requirements]
    extras = (
        sorted(Requirement(runtime_requirements[0]).extras)
        if runtime_requirements and not Path(runtime_requirements[0]).is_absolute()
        else []
    )
    try:
        if release.endswith(".whl"):
            wheel = Path(release).expanduser().absolute()
            if not wheel.is_file():
                raise UsageError(f"there is no file {shorten_locations(format_path(wheel))}")
            package, version, _, _ = parse_wheel_filename(wheel.name)
            # A local build must not overwrite the records of the published release.
            label, requirement = f"{version}-wheel", str(wheel)
            other_requirements += _read_extra_requirements(wheel, extras)
        elif "/" in release:
            tree, _, revision = release.partition("#")
            commit = resolve_commit(Path(tree).expanduser(), revision)
            source = f"{package} @ git+{Path(tree).expanduser().resolve().as_uri()}@{commit}"
            return msgspec.structs.replace(
                backend,
                name=f"{backend.name}@{commit[:10]}",
                requirements=(source, *other_requirements),
                interpreter="",
                cuda=0,
            )
        else:
            version = Version(release)
            extras_suffix = f"[{','.join(extras)}]" if extras else ""
            label, requirement = str(version), f"{package}{extras_suffix}=={version}"
    except (InvalidVersion, InvalidWheelFilename) as error:
        raise UsageError(
            f'{backend.name}@{release}: after "@" comes a version, a wheel or a checkout'
        ) from error
    python, cuda = backend.python, backend.cuda
    for release_entry in backend.releases:
        if matches_specifier(str(version), release_entry.version):
            # A companion package has the published versions only, and not that of a local wheel.
            additions = [
                item.replace("{version}", str(version))
                for item in release_entry.requirements
                if not (release.endswith(".whl") and "{version}" in item)
            ]
            replaced_names = set(map(_get_distribution_name, additions))
            other_requirements = [
                *(
                    item
                    for item in other_requirements
                    if _get_distribution_name(item) not in replaced_names
                ),
                *additions,
            ]
            python, cuda = release_entry.python or python, release_entry.cuda or cuda
    return msgspec.structs.replace(
        backend,
        name=f"{backend.name}@{label}",
        package=package,
        requirements=(requirement, *other_requirements),
        python=python,
        # A local wheel's CUDA release is known only after it is installed.
        cuda=0 if release.endswith(".whl") else cuda,
        interpreter="",
    )


def query_git(tree: Path, *arguments: str) -> str:
    """Run git in `tree` and return its output. Raise UsageError if it fails."""
    try:
        return run_git(tree, *arguments)
    except RunError as error:
        raise UsageError(str(error)) from error


def resolve_commit(tree: Path, revision: str) -> str:
    """Return the commit hash of `revision` in `tree`.

    An empty `revision` means HEAD, and raises UsageError if tracked files have uncommitted changes.
    """
    if not revision and query_git(tree, "status", "--porcelain", "--untracked-files=no"):
        raise UsageError(
            f"{format_path(tree)} has changes that are not committed, and would not be built"
        )
    return query_git(
        tree, "rev-parse", "--verify", "--end-of-options", f"{revision or 'HEAD'}^{{commit}}"
    )


def get_commit_details(backend: Backend) -> dict[str, str]:
    """Return {"commit": HASH} for the record of a backend built from source, or else {}."""
    if backend.interpreter:
        return {}
    if source := next(filter(None, map(parse_git_requirement, backend.requirements)), None):
        return {"commit": source[2]}
    commit = backend.snapshots[0].commit if backend.snapshots else ""
    return {"commit": commit} if commit else {}


def _read_extra_requirements(wheel: Path, extras: list[str]) -> list[str]:
    """Return the requirements that `wheel` declares for `extras`, such as the CUDA libraries.

    Installing a wheel by its path does not install them.
    """
    if not extras:
        return []
    # Deferred, to keep start-up fast.
    import zipfile

    from packaging.metadata import Metadata

    try:
        with zipfile.ZipFile(wheel) as archive:
            name = next(name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
            declared_requirements = (
                Metadata.from_email(archive.read(name), validate=False).requires_dist or []
            )
    except (zipfile.BadZipFile, StopIteration, ValueError) as error:
        raise UsageError(f"{wheel.name} is no valid wheel") from error
    return [
        str(item).partition(";")[0].strip()
        for item in declared_requirements
        if item.marker and any(item.marker.evaluate({"extra": extra}) for extra in extras)
    ]


def _get_distribution_name(requirement: str) -> str:
    """Return the distribution that `requirement` installs, or "" if only a build can tell."""
    path = Path(requirement)
    if not path.is_absolute():
        return canonicalize_name(Requirement(requirement).name)
    if not path.is_dir():
        return canonicalize_name(re.split(r"-(?=\d)", path.name)[0])
    file = path / "pyproject.toml"
    project = toml.read_file(file).get("project", {}) if file.is_file() else {}
    return canonicalize_name(project.get("name", ""))
