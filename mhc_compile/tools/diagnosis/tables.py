"""A diagnosis as text."""

from rich import box
from rich.table import Column, Table
from rich.text import Text

from mhc_compile.tools.diagnosis.records import Chain

_HEADERS = (
    "Forward\ngain",
    "Backward\ngain",
    "Distance",
    "Forward\nso far",
    "Backward\nso far",
    "Contrast\nso far",
    "Spread",
)


def number(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 1000 else f"{value:.2e}"


def chain_table(index: int, chain: Chain) -> Table:
    count = len(chain.sites)
    table = Table(
        Column("Site", overflow="fold"),
        *(Column(header, justify="right", no_wrap=True) for header in _HEADERS),
        title=f"Chain {index}: {count} site{'s' * (count > 1)}, {len(chain.readout)} streams, {chain.mixing} mixing, "
        f"{chain.tokens} token{'s' * (chain.tokens > 1)}",
        caption=f"Worst over all ranges: forward gain {number(chain.worst('forward_gain'))}, backward gain "
        f"{number(chain.worst('backward_gain'))}, norm {number(chain.worst('norm'))}",
        title_justify="left",
        caption_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
    )
    for last, site in enumerate(chain.sites):
        so_far = chain.spans[0, last]
        table.add_row(
            Text(site.name),
            number(site.forward_gain),
            number(site.backward_gain),
            f"{site.distance:.1e}",
            *map(number, (so_far.forward_gain, so_far.backward_gain, so_far.contrast, site.spread)),
        )
    return table
