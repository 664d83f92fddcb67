"""``python -m benchmarks``."""

import traceback
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks import display, rows
from benchmarks.setting import Setting

NAMES = [*rows.GROUPS, *rows.ROWS]


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"By default targets and peers. Of: {', '.join(NAMES)}.")
    ] = None,
    toy: Annotated[bool, typer.Option("--toy", help="Run at tiny sizes on the CPU, to check the code.")] = False,
    device: Annotated[str | None, typer.Option(help="cpu or cuda; by default cuda, where there is one.")] = None,
    patience: Annotated[float, typer.Option(min=0, help="A factor on the number of timed rounds.")] = 1.0,
    processes: Annotated[int, typer.Option(min=1, help="Run each row in so many, and keep the medians.")] = 1,
    output: Annotated[Path | None, typer.Option(help="By default results/cpu, results/cuda or results/toy.")] = None,
    show: Annotated[bool, typer.Option("--show", help="Run nothing: print and plot the stored results.")] = False,
) -> None:
    """Compare mHC implementations, and measure the project's figures against their targets."""
    if unknown := [name for name in names or () if name not in NAMES]:
        raise typer.BadParameter(f"There is no benchmark {unknown[0]!r}. The names are {', '.join(NAMES)}.")
    has_gpu = torch.cuda.is_available()
    device = device or ("cuda" if has_gpu and not toy else "cpu")
    if device != "cpu" and not (device == "cuda" and (has_gpu or show)):
        raise typer.BadParameter(f"There is no device {device!r} here.")
    setting = Setting(torch.device(device), toy, patience)
    chosen, folder = rows.select(names or (), setting), output or Path("results", "toy" if toy else device)
    if not (toy or show) and (alien := [name for name in chosen if _is_for_another(name, device)]):
        raise typer.BadParameter(f"{alien[0]} does not run on {device}, except with --toy.")

    failed = []
    for name in () if show else chosen:
        typer.echo(f"Running {name}", err=True)
        try:
            record = (
                rows.run(name, setting, folder) if processes == 1 else rows.run_apart(name, setting, folder, processes)
            )
        except Exception:
            traceback.print_exc()
            failed.append(name)
        else:
            display.show([record])
    records = rows.stored(folder)
    if show or len(chosen) > 1:
        display.show([record for record in records if record["name"] in set(chosen) - set(failed)])
    display.plot(records, folder / "connection.png")
    typer.echo(f"The results are in {folder}.")
    if failed:
        raise SystemExit(f"These failed: {', '.join(failed)}.")


def _is_for_another(name: str, device: str) -> bool:
    return name.startswith("gpu-" if device == "cpu" else "cpu-")


if __name__ == "__main__":
    typer.run(main)
