"""The wording and grouping that the tables and the page share."""

import collections
import re
from collections.abc import Iterable
from typing import NamedTuple

from mhc_compile.records import Site, Skipped, counted, readable_bytes
from mhc_compile.tools.report.findings import Findings

LONE_SITE = "A chain of one site mixes nothing: its streams meet no second branch."


class SkippedLine(NamedTuple):
    """The skipped adds that share a source line and a reason."""

    first: Skipped
    modules: str
    adds: int


def headline(report: Findings) -> str:
    if not report.sites:
        return "no residual add to rewrite"
    return f"{counted(len(report.sites), 'site')} in {counted(len(report.chains), 'chain')}"


def facts(report: Findings) -> dict[str, str]:
    sites, rows = report.sites, {}
    if sites:
        share = f" ({report.added_parameters / report.model_parameters:.2%})" if report.model_parameters else ""
        rows["Streams"] = _distinct(f"{site.streams} in {site.dtype}, {site.kind}" for site in sites)
        rows["Kernels"] = _distinct(site.kernels for site in sites)
        added = f"{report.added_parameters:,}{share}, in {counted(report.mixers, 'mixer')}"
        rows["Added parameters"] = added if report.mixers else "none"
    if report.blocks:
        rows["Added memory"] = (
            f"{readable_bytes(report.saved_bytes)} for the backward, "
            f"{readable_bytes(report.bytes_without_recompute)} without recompute"
        )
    if sites:
        rows["Traffic on a GPU"] = (
            f"{readable_bytes(report.forward_bytes_per_token)} per token forward, "
            f"{readable_bytes(report.backward_bytes_per_token)} backward (computed)"
        )
    rows["Capture"] = ", ".join(
        [
            counted(len(report.graphs), "graph"),
            counted(len(report.breaks), "graph break"),
            counted(len(report.skipped), "skipped add"),
        ]
    )
    return rows


def chain_title(chain: list[Site]) -> str:
    return f"Chain {chain[0].chain}: {counted(len(chain), 'site')} of width {chain[0].width}"


def skipped_lines(report: Findings) -> list[SkippedLine]:
    groups = collections.defaultdict(list)
    for add in report.skipped:
        groups[add.source, add.reason].append(add)
    return [SkippedLine(adds[0], _pattern([add.label for add in adds]), len(adds)) for adds in groups.values()]


def breaks(report: Findings) -> dict[str, int]:
    return collections.Counter(report.breaks)


def _pattern(paths: list[str]) -> str:
    """``layers.*.attn`` for the same module of several layers."""
    families = collections.defaultdict(set)
    for path in paths:
        families[re.sub(r"\b\d+\b", "*", path)].add(path)
    return ", ".join(family if len(members) > 1 else members.pop() for family, members in families.items())


def _distinct(texts: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(texts))
