"""Lists the versions of ONNX's operators that a model of opset 7 or later can use."""

from __future__ import annotations

import functools
from collections import defaultdict

import onnx

_MAX_OPSET = 29


def list_operator_versions() -> list[tuple[str, str, int]]:
    """Return (domain, name, version) for each operator version in opsets 7 to `_MAX_OPSET`.

    All versions in ai.onnx.ml are included, and deprecated versions are not.
    """
    schemas_by_operator = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain in ("", "ai.onnx.ml") and schema.since_version <= _MAX_OPSET:
            schemas_by_operator[schema.domain, schema.name].append(schema)
    operator_versions = []
    for (domain, name), schemas in sorted(schemas_by_operator.items()):
        version_in_opset_7 = max(
            (schema.since_version for schema in schemas if schema.since_version <= 7), default=0
        )
        versions = sorted(schema.since_version for schema in schemas if not schema.deprecated)
        operator_versions += [
            (domain, name, version)
            for version in versions
            if domain or version >= version_in_opset_7
        ]
    return operator_versions


@functools.cache
def list_qualified_operator_versions() -> list[tuple[str, int]]:
    """Return `list_operator_versions()` as (qualified name, version).

    A name has its domain as a prefix, as in a case's metadata.
    """
    return [
        (f"{domain}.{op}".lstrip("."), version) for domain, op, version in list_operator_versions()
    ]
