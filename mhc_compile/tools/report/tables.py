"""A report as tables for a terminal. Every cell is a ``Text``, so no name or source line is read as markup."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from mhc_compile.records import Add, Site, readable_bytes, span
from mhc_compile.tools.report import summary
from mhc_compile.tools.report.findings import Findings

_NUMBERS = {"Site", "Segment", "Chain", "Adds", "Times", "Keeps", "Without recompute"}


def render(report: Findings) -> RenderableType:
    return Group(*_parts(report))


def _parts(report: Findings) -> Iterator[RenderableType]:
    yield Text(f"{report.model}: {summary.headline(report)}", "bold")
    facts = Table.grid(padding=(0, 2))
    for name, value in summary.facts(report).items():
        facts.add_row(Text(name, "dim"), Text(value))
    yield facts
    quoted: set[str] = set()
    for chain in report.chains:
        yield _table(
            summary.chain_title(chain), ("Site", "Module", "Source", "Mixer", "Segment"), _sites(chain, quoted)
        )
        if len(chain) == 1:
            yield Text(summary.LONE_SITE, "yellow")
    if report.blocks:
        rows = [
            (index, block.chain, span(block.positions), *map(readable_bytes, sizes))
            for index, block in enumerate(report.blocks)
            for sizes in [(block.saved_bytes, block.bytes_without_recompute)]
        ]
        yield _table("Recompute plan", ("Segment", "Chain", "Sites", "Keeps", "Without recompute"), rows)
    if lines := summary.skipped_lines(report):
        skipped = [(line.adds, line.modules, _source(line.first), line.first.reason) for line in lines]
        yield _table("Skipped adds", ("Adds", "Module", "Source", "Reason"), skipped)
    if report.breaks:
        yield _table("Graph breaks", ("Times", "Where and why"), [(n, at) for at, n in summary.breaks(report).items()])


def _sites(chain: list[Site], quoted: set[str]) -> Iterator[Sequence[object]]:
    """A source line is quoted where it first appears."""
    for site in chain:
        if site.opening_mixer is not None:
            yield "open", site.label, "", f"{site.opening_mixer}_*", ""
        source = site.location if site.source in quoted else _source(site)
        quoted.add(site.source)
        mixer = site.mixer if site.spelled else f"{site.mixer}_*"
        yield site.position, site.label, source, mixer, "" if site.block is None else site.block


def _source(add: Add) -> Text:
    return Text.assemble(add.location, "\n", (add.code, "cyan")) if add.code else Text(add.location)


def _table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> RenderableType:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, header_style="dim")
    for header in headers:
        table.add_column(header, justify="right" if header in _NUMBERS else "left", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(str(cell)) for cell in row))
    return Group(Text(), Text(title, "bold"), table)
