"""Joins the entries that differ only in their types into the rows of a table that people read."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnx_matrix.capabilities.document import Entry, Status

type _Product = tuple[tuple[str, frozenset[str]], ...]  # The types of each parameter.


class Row(NamedTuple):
    """The entries of one operator that have the same opset range, status and limitations."""

    operator: str
    opsets: str
    types: str
    status: Status
    pass_count: int
    case_count: int
    max_ulps: float | None
    limitations: tuple[str, ...]


def make_rows(entries: Iterable[Entry]) -> list[Row]:
    """Return the rows for `entries`, by operator, status and opset."""
    groups, parameters = defaultdict(list), defaultdict(set)
    for entry in entries:
        parameters[entry.operator].add(tuple(entry.types))
        texts = tuple(dict.fromkeys(item.text for item in entry.limitations))
        groups[entry.operator, [*Status].index(entry.status), entry.opsets, texts].append(entry)
    return [
        Row(
            operator,
            f"{low}-{high}" if low < high else str(low),
            format_types([entry.types for entry in group], len(parameters[operator] - {()}) == 1),
            group[0].status,
            sum(entry.pass_count for entry in group),
            sum(entry.case_count for entry in group),
            max((entry.max_ulps for entry in group if entry.max_ulps is not None), default=None),
            texts,
        )
        for (operator, _, (low, high), texts), group in sorted(groups.items())
    ]


def format_types(signatures: Sequence[dict[str, str]], allows_bare_types: bool = True) -> str:
    """Return `signatures` as in "float32, int8; T=bool,string Tind=int32,int64".

    Each combination in a part is one of `signatures`. A bare type stands for all parameters, so
    `allows_bare_types` must be false if an operator's optional inputs bring further parameters.
    """
    bare = [item for item in signatures if allows_bare_types and len(set(item.values())) == 1]
    uniform = {type_name for item in bare for type_name in item.values()}
    products: list[_Product] = [
        tuple((name, frozenset({value})) for name, value in signature.items())
        for signature in signatures
        if signature not in bare
    ]
    for index in range(max(map(len, products), default=0)):
        merged: defaultdict[tuple[_Product, _Product, str], set[str]] = defaultdict(set)
        for product in products:
            if len(product) > index:
                name, types = product[index]
                merged[product[:index], product[index + 1 :], name] |= types
        products = [product for product in products if len(product) <= index] + [
            (*before, (name, frozenset(types)), *after)
            for (before, after, name), types in merged.items()
        ]
    parts = [", ".join(sorted(uniform, key=_get_natural_key))]
    parts += (
        " ".join(f"{name}={','.join(sorted(types, key=_get_natural_key))}" for name, types in item)
        for item in products
    )
    return "; ".join(filter(None, parts)) or "unknown"


def _get_natural_key(type_name: str) -> str:
    """Return a key that sorts int8 before int16."""
    return re.sub(r"\d+", lambda number: number[0].zfill(3), type_name)
