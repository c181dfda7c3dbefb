"""List the releases of a package, from the index or registry that the user has configured."""

import json
import re
import sys
from contextlib import suppress

from packaging.version import InvalidVersion, Version

from onnx_matrix.system.cache import reserve_temporary_directory
from onnx_matrix.system.environments import check_system_packages
from onnx_matrix.system.errors import RunError
from onnx_matrix.system.processes import run_tool
from onnx_matrix.system.python_versions import PYTHON_VERSIONS
from onnx_matrix.system.uv import Uv

_NO_SOLUTION = re.compile(r"No solution found|unsatisfiable")
# uv also reports these as "No solution found", although the index has not answered.
_INDEX_FAILURE = re.compile(
    r"401 Unauthorized|403 Forbidden|network was disabled|could not be fetched"
    r"|downloaded from a registry|not found in the (cache|package registry|provided package)"
)


def list_python_releases(package: str, oldest: Version, newest: Version) -> list[str]:
    """Return the releases of `package` from `oldest` to `newest`, in ascending order.

    A yanked release or a pre-release is included only if it is one of those two. uv has no command
    for this, but it knows the index and its credentials. So it resolves the package repeatedly,
    excluding the releases found so far, for each Python version.
    """
    uv = Uv.from_environment()
    releases: set[Version] = set()

    def resolve_release(specifier: str, python: str, prerelease: str) -> Version | None:
        """Return the lowest release that matches `specifier` on version `python`, or None."""
        (path := get_directory() / "requirements.txt").write_text(f"{package}{specifier}")
        command = ["pip", "compile", "--no-deps", "--no-build", "--universal", str(path)]
        command += ["--python", sys.executable, f"--python-version={python}"]
        command += ["--resolution=lowest", f"--prerelease={prerelease}"]
        try:
            output = uv.run(command, get_directory(), f"could not list the releases of {package}")
        except RunError as error:
            message = " ".join(str(error).split())
            if _INDEX_FAILURE.search(message) or not _NO_SOLUTION.search(message):
                raise
            return None
        return Version(re.findall(r"^[\w.-]+==([\w.+!]+)", output, re.MULTILINE)[0])

    with reserve_temporary_directory() as get_directory:
        for python in PYTHON_VERSIONS:
            while True:
                # ">1.0" would exclude 1.0.post1 too, and "!=1.0" does not.
                exclusions = "".join(f",!={release}" for release in releases)
                specifier = f">={oldest},<={newest}{exclusions}"
                if not (release := resolve_release(specifier, python, "disallow")):
                    break
                releases.add(release)
        for bound in {oldest, newest} - {Version(release.public) for release in releases}:
            matches = (resolve_release(f"=={bound}", python, "allow") for python in PYTHON_VERSIONS)
            if release := next(filter(None, matches), None):
                releases.add(release)
    return list(map(str, sorted(releases)))


def list_npm_releases(package: str, oldest: Version, newest: Version) -> list[str]:
    """Return the releases of `package` from `oldest` to `newest`, ascending, in npm's format.

    A pre-release is included only if it is one of those two.
    """
    check_system_packages(package, {"npm": "npm"})
    output = run_tool(
        ["npm", "view", "--json", "--loglevel=error", "--", package, "versions"],
        f"could not list the releases of {package}",
    )
    try:
        names = json.loads(output)
    except ValueError as error:
        raise RunError(f"npm did not list the releases of {package} as JSON") from error
    releases = {}
    for name in [names] if isinstance(names, str) else names:
        with suppress(InvalidVersion):
            version = Version(name)
            if version in (oldest, newest) or ("-" not in name and oldest < version < newest):
                releases[version] = name
    return [releases[version] for version in sorted(releases)]
