"""Tables and a plot of stored results."""

from pathlib import Path
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.table import Column, Table

from benchmarks.records import Figure

Record = dict[str, Any]
COLUMNS = {
    "forward_ms": ("forward ms", ",.2f"),
    "backward_ms": ("backward ms", ",.2f"),
    "total_ms": ("both ms", ",.2f"),
    "spread_ms": ("IQR ms", ".2f"),
    "over_ours": ("× ours", ".2f"),
    "over_floor": ("× floor", ".2f"),
    "peak_mib": ("peak MiB", ",.0f"),
    "cold_compile_s": ("cold s", ".1f"),
    "warm_compile_s": ("warm s", ".1f"),
}
PANELS = {"over_floor": "time over the bandwidth floor", "peak_mib": "peak memory, MiB"}


def _cells(figure: Figure, toy: bool) -> tuple[str, ...]:
    spread = "" if figure.spread is None else f" ± {figure.spread / 2:.2f}"
    bound, limit = ("≤", figure.at_most) if figure.at_least is None else ("≥", figure.at_least)
    verdict = {None: "", True: "[green]met", False: "[red]missed"}[None if toy else figure.met]
    target = "" if limit is None else f"{bound} {limit:g}{figure.unit}"
    return figure.name, f"{figure.value:.2f}{spread}{figure.unit}", target, verdict


def _figures(records: list[Record]) -> Table:
    table = Table("row", "figure", Column("value", justify="right", no_wrap=True), "target", "")
    for record in records:
        rounds = f", {record['rounds']} rounds" if record["rounds"] else ""
        table.add_row(record["name"], f"[italic]{record['where']}{rounds}")
        for figure in record["figures"]:
            table.add_row("", *_cells(Figure(**figure), record["toy"]))
        table.add_section()
    return table


def _comparison(record: Record) -> Table:
    lines = record["contestants"]
    keys = [key for key in COLUMNS if any(line[key] is not None for line in lines.values())]
    headers = (Column(COLUMNS[key][0], justify="right") for key in keys)
    table = Table(Column(no_wrap=True), *headers, title=f"{record['where']}, {record['rounds']} rounds")
    for name, line in lines.items():
        table.add_row(name, *("" if line[key] is None else format(line[key], COLUMNS[key][1]) for key in keys))
    return table


def show(records: list[Record]) -> None:
    console = Console(width=120, highlight=False)
    for record in filter(lambda record: record["contestants"], records):
        console.print(_comparison(record), *map(escape, record["notes"]), sep="\n")
    if rest := [record for record in records if not record["contestants"]]:
        console.print(_figures(rest), *(escape(note) for record in rest for note in record["notes"]), sep="\n")
    for machine in dict.fromkeys(map(_machine, records)):
        console.print(machine)


def _machine(record: Record) -> str:
    toy = " At toy size, so the figures mean nothing." if record["toy"] else ""
    return f"{record['device']}; {record['processor']}; torch {record['versions'].get('torch')}.{toy}"


def plot(records: list[Record], path: Path) -> None:
    """The connection alone, over the widths that have been measured."""
    sweep = [record for record in records if record["width"]]
    if not sweep:
        return
    try:
        from matplotlib.figure import Figure as Canvas
    except ImportError:
        print("There is no plot, because matplotlib is not installed.")
        return
    canvas = Canvas(figsize=(10, 4), layout="constrained")
    widths = [record["width"] for record in sweep]
    names = dict.fromkeys(name for record in sweep for name in record["contestants"])
    for axes, (key, label) in zip(canvas.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for name in names:
            axes.plot(widths, [record["contestants"].get(name, {}).get(key) for record in sweep], "o-", label=name)
        axes.set(xscale="log", xlabel="C", ylabel=label, ylim=(0, None))
        axes.set_xticks(widths, map(str, widths))
        axes.minorticks_off()
    canvas.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    canvas.suptitle(f"The connection alone, forward and backward\n{_machine(sweep[0])}", fontsize="medium")
    canvas.savefig(path, dpi=150)
