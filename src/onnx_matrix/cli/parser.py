"""The argument parser: every command and its options."""

import argparse
from pathlib import Path

from onnx_matrix import __version__
from onnx_matrix.config import options
from onnx_matrix.config.actions import StoreOnce

_BACKEND_HELP = "NAME, NAME@VERSION, NAME@WHEEL, package.module[:Class] or file.py[:Class]"
_EXIT_STATUS_HELP = (
    "exit status: 0 as expected, 1 unexpected results, 2 bad usage or input, 3 could not finish"
)


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands."""
    parser = argparse.ArgumentParser(
        prog="onnx-matrix",
        description="Find out what each ONNX backend really computes correctly.",
        epilog=_EXIT_STATUS_HELP,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, help_text: str) -> argparse.ArgumentParser:
        """Add the command `name`, with the option --verbose, and return its parser."""
        subparser = subparsers.add_parser(
            name, help=help_text, description=help_text, allow_abbrev=False
        )
        subparser.register("action", None, StoreOnce)
        subparser.add_argument(
            "-v",
            "--verbose",
            action="store_true",
            help="log what is installed, run and retried, and why",
        )
        return subparser

    run_parser = add_command("run", "run cases on backends, against their expectations")
    run_parser.add_argument("backends", nargs="+", metavar="BACKEND", help=_BACKEND_HELP)
    options.add_failed_option(run_parser.add_argument)
    options.add_coverage_option(run_parser.add_argument)
    _add_execution_options(run_parser)

    list_parser = add_command("list", "show the backends, or the cases of a selection")
    list_parser.add_argument("kind", choices=["backends", "cases"], type=str.casefold)
    _add_selection_groups(list_parser)

    expect_parser = add_command("expect", "write expectation files from records, or check them")
    expect_parser.add_argument("action", choices=["update", "check"], type=str.casefold)
    expect_parser.add_argument("backends", nargs="*", metavar="BACKEND", help="the default is all")
    expect_parser.add_argument(
        "--findings",
        type=options.parse_path,
        metavar="DIR",
        help="adopt the findings of fuzz in DIR, instead of a record",
    )
    options.add_out_option(expect_parser.add_argument)

    report_parser = add_command(
        "report", "merge records into junit.xml, index.html, summary.md and CSV"
    )
    report_parser.add_argument(
        "directories", nargs="*", type=Path, metavar="DIR", help="the default is --out"
    )
    options.add_out_option(report_parser.add_argument)

    compare_parser = add_command("compare", "show what changed between two records")
    compare_parser.add_argument(
        "first", metavar="A", help="a backend, or a directory with its record"
    )
    compare_parser.add_argument(
        "second", nargs="?", metavar="B", help="without it, A's last two runs"
    )
    format_group = compare_parser.add_mutually_exclusive_group()
    format_group.add_argument("--json", action="store_true", help="print JSON")
    format_group.add_argument("--markdown", action="store_true", help="print Markdown")
    options.add_out_option(compare_parser.add_argument)

    support_parser = add_command(
        "support", "show what a backend's record says it supports, and what to implement next"
    )
    support_parser.add_argument(
        "backend", metavar="BACKEND", help="a backend, or a directory with its record"
    )
    format_group = support_parser.add_mutually_exclusive_group()
    format_group.add_argument("--all", action="store_true", help="list every gap, not the first 20")
    format_group.add_argument("--json", action="store_true", help="print the table and the gaps")
    format_group.add_argument("--markdown", action="store_true", help="print the table to publish")
    options.add_out_option(support_parser.add_argument)

    qualify_parser = add_command("qualify", "decide whether a release may ship")
    qualify_parser.add_argument(
        "--baseline", metavar="BACKEND", help="the release currently in use"
    )
    qualify_parser.add_argument(
        "--candidate", metavar="BACKEND", help="the release to compare with the baseline"
    )
    qualify_parser.add_argument(
        "--records",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="compare the records under DIR, and run nothing (repeatable)",
    )
    qualify_parser.add_argument(
        "--fuzz",
        type=options.parse_seconds,
        metavar="S",
        help="also fuzz for S seconds, for graphs that only the baseline computes correctly",
    )
    options.add_timing_options(qualify_parser.add_argument, ("slowdown", "memory-growth"))
    _add_execution_options(qualify_parser)

    measure_parser = add_command("measure", "measure the time and memory of models on each backend")
    measure_parser.add_argument(
        "backends", nargs="+", metavar="BACKEND", help="ratios are to the first"
    )
    options.add_timing_options(measure_parser.add_argument)
    _add_analysis_options(measure_parser)

    layers_parser = add_command(
        "layers", "show where in a graph a backend or a changed model loses accuracy"
    )
    layers_parser.add_argument("backend", metavar="BACKEND", help=_BACKEND_HELP)
    layers_parser.add_argument("--json", action="store_true", help="print JSON")
    _add_analysis_options(layers_parser)

    export_parser = add_command("export", "write cases as files, for runtimes with no Python")
    export_parser.add_argument("output_directory", type=Path, metavar="DIR")
    export_parser.add_argument(
        "--format", default="onnx", metavar="NAME", help="onnx (the default) or iree"
    )
    _add_selection_groups(export_parser)

    bisect_parser = add_command(
        "bisect", "find the releases between which cases change their outcome"
    )
    bisect_parser.add_argument("backend", metavar="BACKEND", help="one that comes from a package")
    bisect_parser.add_argument("--from", dest="oldest", metavar="VERSION", help="or a commit")
    bisect_parser.add_argument("--to", dest="newest", metavar="VERSION")
    bisect_parser.add_argument(
        "--findings",
        type=options.parse_path,
        metavar="DIR",
        help="write into each report of fuzz or reduce in DIR the release in which its bug began",
    )
    bisect_parser.add_argument(
        "--source",
        type=options.parse_path,
        metavar="DIR",
        help="a git checkout, whose commits are built",
    )
    bisect_parser.add_argument("--every", action="store_true", help="try every release")
    options.add_timing_options(bisect_parser.add_argument, ("slowdown",))
    options.add_comparison_options(bisect_parser.add_argument)
    _add_selection_groups(bisect_parser)

    reduce_parser = add_command(
        "reduce", "shrink a failing case to the fewest nodes, and write a bug report"
    )
    reduce_parser.add_argument("backend", metavar="BACKEND", help=_BACKEND_HELP)
    reduce_parser.add_argument(
        "--out", required=True, type=Path, metavar="DIR", help="a new directory"
    )
    reduce_parser.add_argument(
        "--budget",
        type=options.parse_seconds,
        default=600,
        metavar="S",
        help="time to search (600)",
    )
    options.add_comparison_options(reduce_parser.add_argument)
    options.add_python_option(reduce_parser.add_argument)
    _add_selection_groups(reduce_parser)

    fuzz_parser = add_command(
        "fuzz", "search for new faults with generated graphs, and write a report on each"
    )
    fuzz_parser.add_argument("backend", metavar="BACKEND", help=_BACKEND_HELP)
    fuzz_parser.add_argument(
        "--budget", type=options.parse_seconds, metavar="S", help="time to search (60)"
    )
    fuzz_parser.add_argument("--seed", type=int, metavar="N", help="the default is a new one")
    fuzz_parser.add_argument(
        "--op", action="append", default=[], help="only graphs with this operator (repeatable)"
    )
    fuzz_parser.add_argument(
        "--cases",
        action="append",
        default=[],
        metavar="PATH",
        help="start from subgraphs of these models, instead of generated graphs (repeatable)",
    )
    fuzz_parser.add_argument(
        "--blind", action="store_true", help="do not let coverage guide the search"
    )
    fuzz_parser.add_argument(
        "--out", type=options.parse_path, metavar="DIR", help="the default is reports/fuzz/BACKEND"
    )
    fuzz_parser.add_argument(
        "--merge",
        action="extend",
        nargs="+",
        type=options.parse_path,
        metavar="DIR",
        help="merge the findings of other runs, instead of searching",
    )
    fuzz_parser.add_argument(
        "--timeout",
        dest="case_timeout",
        type=options.parse_seconds,
        metavar="S",
        help="timeout for each graph",
    )
    options.add_python_option(fuzz_parser.add_argument)
    _add_worker_options(fuzz_parser)
    options.add_model_options(fuzz_parser.add_argument_group("models of --cases").add_argument)

    debug_parser = add_command("debug", "run one case in a debugger, in the backend's environment")
    debug_parser.add_argument("backend", metavar="BACKEND", help=_BACKEND_HELP)
    debug_parser.add_argument(
        "--under",
        default="",
        metavar="COMMAND",
        help="a debugger to use instead of pdb, such as 'gdb --args'",
    )
    options.add_python_option(debug_parser.add_argument)
    _add_selection_groups(debug_parser)

    init_parser = add_command("init", "set up this directory to test your backend")
    init_parser.add_argument(
        "name", nargs="?", default="mine", metavar="NAME", help="the backend's name"
    )

    cache_parser = add_command(
        "cache", "show the cache's disk usage, prune unused environments, or clear it"
    )
    cache_parser.add_argument(
        "action", nargs="?", choices=["show", "prune", "clear"], type=str.casefold
    )
    cache_parser.add_argument(
        "--days",
        type=options.parse_day_count,
        metavar="N",
        help="prune the environments that have been unused for N days (30)",
    )

    completion_parser = add_command("completion", "print the completion script for a shell")
    completion_parser.add_argument("shell", choices=["bash", "zsh", "fish"], type=str.casefold)

    for name in ("run", "list", "report", "qualify", "measure", "fuzz"):
        subparsers.choices[name].add_argument(
            "--json", action="store_true", help="print JSON, and all other output to stderr"
        )
    return parser


def _add_selection_groups(parser: argparse.ArgumentParser) -> None:
    """Add the option groups that select cases and set the inputs of models."""
    options.add_selection_options(parser.add_argument_group("selection").add_argument)
    options.add_model_options(parser.add_argument_group("models of --cases").add_argument)


def _add_analysis_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `measure` and `layers` share."""
    options.add_comparison_options(parser.add_argument)
    options.add_original_option(parser.add_argument)
    options.add_python_option(parser.add_argument)
    options.add_out_option(parser.add_argument)
    _add_selection_groups(parser)


def _add_worker_options(parser: argparse.ArgumentParser) -> None:
    """Add -n, the worker count, and --tx, the workers on other machines."""
    parser.add_argument(
        "-n",
        dest="workers",
        type=options.parse_worker_count,
        metavar="N",
        help="workers (default: auto)",
    )
    parser.add_argument(
        "--tx",
        action="append",
        default=[],
        type=options.parse_remote_spec,
        metavar="SPEC",
        help="a remote pytest-xdist worker, as in ssh=HOST//python=EXE (repeatable)",
    )


def _add_execution_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `run` and `qualify` share."""
    options.add_run_options(parser.add_argument)
    _add_worker_options(parser)
    _add_selection_groups(parser)
