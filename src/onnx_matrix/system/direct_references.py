"""Pin and check requirements that name a repository or a directory, whose content can change."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from onnx_matrix.system.cache import get_cache_directory
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.processes import run_tool

_GIT_REQUIREMENT = re.compile(
    r"(?P<name>[^@]+@ *git\+)(?P<url>[\w+]+://[^/]*/[^@#\s]*)(?:@(?P<reference>[^#\s]+))?(?P<rest>.*)"
)
_COMMIT = re.compile(r"[0-9a-f]{7,40}")


def pin_git_reference(requirement: str) -> str:
    """Return `requirement` with its git branch or tag, if it has one, replaced by the commit."""
    match = _GIT_REQUIREMENT.fullmatch(requirement)
    if not match or _COMMIT.fullmatch(match["reference"] or ""):
        return requirement
    commit = _resolve_reference(match["url"], match["reference"] or "HEAD")
    return f"{match['name']}{match['url']}@{commit}{match['rest']}"


@functools.cache  # The commit must not change during a run.
def _resolve_reference(url: str, reference: str) -> str:
    """Return the commit of `reference` in the repository at `url`, or raise UsageError."""
    command = ["git", "ls-remote", "--", url, reference, f"{reference}^{{}}"]
    output = run_tool(command, f'could not look up the git reference "{reference}"')
    commits = {name: commit for commit, name in re.findall(r"(?m)^(\w{40,})\t(.+)$", output)}
    tag = f"refs/tags/{reference}"
    for name in (reference, f"refs/heads/{reference}", f"{tag}^{{}}", tag):
        if name in commits:
            return str(commits[name])
    raise UsageError(f'a repository in `requirements` has no branch or tag "{reference}"')


def check_direct_references(label: str, environment: Path, requirements: Sequence[str]) -> None:
    """Raise UsageError if a package's source can change with no change to `requirements`.

    `environment` is the virtualenv to check, and `label` names it in the message.
    """
    for file in environment.glob("lib/*/site-packages/*.dist-info/direct_url.json"):
        origin = json.loads(file.read_bytes())
        if vcs_info := origin.get("vcs_info"):
            is_tracked = _COMMIT.fullmatch(vcs_info.get("requested_revision", "")) is not None
        else:
            url = urlsplit(origin["url"])
            path = Path(unquote(url.path))
            tracked_roots = (
                get_cache_directory() / "sources",
                environment,
                *map(Path, requirements),
            )
            is_tracked = url.scheme != "file" or any(
                path.resolve().is_relative_to(root.resolve())
                for root in tracked_roots
                if root.is_absolute()
            )
        if not is_tracked:
            raise UsageError(
                f"{label}: its dependency {file.parent.name.partition('-')[0]} comes from a path "
                "or a git branch, whose changes would go unnoticed. Depend on it by name and list "
                "its source in `requirements`, or install it yourself and pass --python."
            )
