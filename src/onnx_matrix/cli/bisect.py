"""`onnx-matrix bisect`: find the releases or commits at which outcomes change."""

import itertools
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from packaging.version import InvalidVersion, Version

from onnx_matrix.backends.backend import Backend
from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.releases import query_git, resolve_commit, select_release
from onnx_matrix.cases.selection import Selection, resolve_cases_argument
from onnx_matrix.config.project import find_project
from onnx_matrix.diagnosis.bisection import ReleaseHistory, bisect_releases
from onnx_matrix.diagnosis.onset import select_onset_releases, select_reported_cases, write_onsets
from onnx_matrix.runner.plan import make_plan, parse_options
from onnx_matrix.runner.result_cache import format_reuse_summary
from onnx_matrix.system.cache import compute_disk_usage
from onnx_matrix.system.errors import ExitStatus, RunError, UsageError
from onnx_matrix.system.files import format_path
from onnx_matrix.system.package_indexes import list_npm_releases, list_python_releases
from onnx_matrix.system.text import (
    escape_control_characters,
    format_byte_size,
    format_count,
    print_notice,
)
from onnx_matrix.system.versions import BackendName

_VERSION_PATTERN = re.compile(r"v?\d+(\.\w+)+([-+][\w.-]+)?|\d{1,3}")
_MAX_UNCHANGED_CASES = 20


def main(options: Namespace) -> ExitStatus:
    """Bisect the releases or commits from --from to --to, and print where outcomes change."""
    project, plan_options = find_project(), parse_options(options)
    if options.findings:
        if plan_options["selection"] != Selection() or options.max_slowdown:
            raise UsageError("--findings takes no other selection of cases, and no --max-slowdown")
        plan_options["selection"] = Selection(cases=(resolve_cases_argument(options.findings),))
    family = BackendName.parse(options.backend).family
    plan = make_plan(project, family, builds_subject=False, **plan_options)
    backend, selected = plan.subject, plan.select_cases()
    endpoints = options.oldest, options.newest
    if options.findings:
        selected = select_reported_cases(selected)
        endpoints = (
            options.oldest or backend.oldest_release,
            options.newest or find_backend(project, options.backend).pinned_version,
        )
    if not all(endpoints):
        raise UsageError("name the releases to search, with --from VERSION and --to VERSION")
    source_tree = options.source or (
        None
        if all(map(_VERSION_PATTERN.fullmatch, endpoints))
        else next(iter(backend.source_trees), None)
    )
    builds = (
        _list_commit_builds(source_tree, *endpoints)
        if source_tree
        else _list_release_builds(backend, *endpoints)
    )
    try:
        history = bisect_releases(
            backend,
            plan.oracle,
            selected,
            builds,
            options.every,
            options.max_slowdown,
            options.threads,
            select_onset_releases if options.findings and not options.every else None,
        )
    except KeyboardInterrupt:
        print_notice("onnx-matrix: interrupted. The environments made so far are kept.")
        sys.stdout.flush()
        # A normal exit would join the threads. The supervisors terminate the workers.
        os._exit(ExitStatus.UNFINISHED)
    for release in builds:
        if release in history.unusable_releases:
            print(
                escape_control_characters(
                    f"skipped {release}: {history.unusable_releases[release]}"
                )
            )
    if len(history.tested_releases) < 2:
        raise RunError(f"fewer than two releases of {backend.package} could be tried")
    case_ids = [case.id for case in selected.cases]
    lines = (
        write_onsets(history, selected.cases, family)
        if options.findings
        else _format_history(history, case_ids)
    )
    print(escape_control_characters("\n".join(lines)))
    results = (result for by_case in history.results.values() for result in by_case.values())
    if summary := format_reuse_summary(results):
        print(escape_control_characters(f"\n{summary}."))
    disk_usage = format_byte_size(compute_disk_usage(history.environments))
    build_count = format_count(len(builds), "commit" if source_tree else "release")
    print(
        f"\nTried {len(history.tested_releases)} of {build_count}. Their environments take "
        f"{disk_usage}; "
        "`onnx-matrix cache clear` frees that."
    )
    return ExitStatus.OK


def _list_release_builds(backend: Backend, *endpoints: str) -> dict[str, str]:
    """Return the published versions between two `endpoints`, oldest first, each keyed by itself.

    Raise UsageError if an endpoint is not a version, or if there are fewer than two releases.
    """
    try:
        oldest, newest = sorted(map(Version, endpoints))
    except InvalidVersion as error:
        raise UsageError(
            f"--from and --to take versions, or commits with --source: {error}"
        ) from error
    select_release(backend, str(oldest))
    list_releases = list_npm_releases if backend.is_from_npm else list_python_releases
    releases = list_releases(backend.package, oldest, newest)
    if len(releases) < 2:
        release_count = format_count(len(releases), "release")
        raise UsageError(
            f"the package index has {release_count} of {backend.package} from {oldest} to {newest}"
        )
    for bound, release in ((oldest, releases[0]), (newest, releases[-1])):
        if Version(Version(release).public) != Version(bound.public):
            print_notice(
                f"The package index has no {backend.package} {bound}. Using {release} instead."
            )
    return {release: release for release in releases}


def _list_commit_builds(source_tree: Path, *endpoints: str) -> dict[str, str]:
    """Return the commits between two `endpoints` as {short hash: "TREE#HASH"}, oldest first.

    Each value can follow `@` in a backend name. Raise UsageError if neither endpoint is an
    ancestor of the other.
    """
    commits = [resolve_commit(source_tree, endpoint) for endpoint in endpoints]
    for older, newer in (commits, commits[::-1]):
        if later_commits := query_git(
            source_tree,
            "rev-list",
            "--first-parent",
            "--ancestry-path",
            "--reverse",
            f"{older}..{newer}",
        ).split():
            return {commit[:10]: f"{source_tree}#{commit}" for commit in (older, *later_commits)}
    raise UsageError(
        f"neither of {' and '.join(endpoints)} comes after the other in {format_path(source_tree)}"
    )


def _format_history(history: ReleaseHistory, case_ids: list[str]) -> Iterator[str]:
    """Yield lines for the outcome changes of `case_ids`, then for the cases with none."""
    unchanged_ids = [
        case_id for case_id in case_ids if len(history.group_releases_by_outcome(case_id)) == 1
    ]
    for case_id in sorted(set(case_ids) - set(unchanged_ids)):
        spans = history.group_releases_by_outcome(case_id)
        for (old_outcome, older), (new_outcome, newer) in itertools.pairwise(spans):
            untried_releases = history.list_releases_between(older[-1], newer[0])
            note = f"  (could not try {', '.join(untried_releases)})" if untried_releases else ""
            yield f"{case_id}  {older[-1]} {old_outcome} -> {newer[0]} {new_outcome}{note}"
            if (
                message := history.messages[newer[0]][case_id]
                or history.messages[older[-1]][case_id]
            ):
                yield f"  {message}"
        if history.is_exhaustive:
            yield "  timeline: " + ", ".join(
                f"{outcome} {_format_release_range(releases)}" for outcome, releases in spans
            )
    for case_id in unchanged_ids[:_MAX_UNCHANGED_CASES]:
        ((outcome, releases),) = history.group_releases_by_outcome(case_id)
        yield f"{case_id}  {outcome} throughout, {_format_release_range(releases)}"
    if len(unchanged_ids) > _MAX_UNCHANGED_CASES:
        yield f"and {len(unchanged_ids) - _MAX_UNCHANGED_CASES:,} more that never change"


def _format_release_range(releases: list[str]) -> str:
    """Return "FIRST..LAST" for `releases`, or the release itself if there is only one."""
    return releases[0] if len(releases) == 1 else f"{releases[0]}..{releases[-1]}"
