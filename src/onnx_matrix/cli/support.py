"""`onnx-matrix support`: show what a backend supports, and what to implement next."""

from argparse import Namespace

import msgspec

from onnx_matrix.capabilities.analysis import analyze_support
from onnx_matrix.cli.record_lookup import load_named_record
from onnx_matrix.records.loading import check_completeness
from onnx_matrix.reports import support as support_report
from onnx_matrix.reports.comparison import format_json
from onnx_matrix.system.errors import ExitStatus, RunError


def main(options: Namespace) -> ExitStatus:
    """Print what the record of `options.backend` shows. Then raise RunError if it is incomplete."""
    record = check_completeness(load_named_record(options.backend, options.out))
    support = analyze_support(record)
    if options.json:
        print(format_json(msgspec.to_builtins(support)))
    elif options.markdown:
        print(support_report.format_support_markdown(support))
    else:
        max_gap_count = None if options.all else support_report.MAX_LISTED_GAPS
        print(support_report.format_support_text(support, max_gap_count))
    if record.incomplete:
        raise RunError(f"the record of {support.backend} is incomplete: {record.incomplete}")
    return ExitStatus.OK
