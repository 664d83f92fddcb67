"""Search the Triton kernels' tile sizes on this GPU, at n = 4:

    python -m benchmarks.tiles          # about two minutes, most of it compiling
    python -m benchmarks.tiles --toy    # the same code in the interpreter; its times mean nothing

A tile also decides how many partial sums the next launch adds, so each is timed within a whole forward or
backward step. The last lines printed replace those of the table they name in mhc_compile/kernels/triton/tiles.py.
"""

import argparse
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

# Tokens, columns, warps, stages and programs per processor, for 16-bit streams. The tile in use is tried first.
CANDIDATES = {
    "write_project": [(64, 64, 8, 1, 1), (64, 32, 8, 4, 1), (32, 64, 8, 3, 1), (32, 32, 4, 3, 3), (64, 64, 16, 3, 1)],
    "read": [(1, 1024, 4, 1, 1), (1, 4096, 8, 1, 1), (1, 4096, 4, 1, 1)],
    "replay": [(1, 1024, 4, 1, 1), (1, 2048, 8, 1, 1), (4, 256, 4, 1, 1)],
    "gradients": [(16, 64, 4, 3, 2), (16, 64, 4, 1, 2), (32, 64, 8, 3, 1), (16, 128, 16, 3, 1)],
}
FORWARD_KERNELS = ("write_project", "read")
WRITES = 4  # the middle of a block of eight
STREAM_TRAFFIC = {"forward": 14, "backward": 24 + WRITES}
MARGIN = 0.99  # a tile must beat the best so far by 1%

Step = Callable[[], tuple[Any, ...]]


def steps(tokens: int, width: int, dtype: torch.dtype, toy: bool) -> dict[str, Step]:
    from mhc_compile.definition import Rule
    from mhc_compile.kernels.triton import backward, forward

    rule, device, writes = (Rule(iterations=1), "cpu", 1) if toy else (Rule(), "cuda", WRITES)
    streams = torch.randn(tokens, 4, width, dtype=dtype, device=device)
    branches = [torch.randn(tokens, width, dtype=dtype, device=device) for _ in range(writes)]
    gates = [torch.rand(tokens, rule.gates, device=device) / 2 for _ in range(writes)]
    weight = torch.randn(rule.rows, 4 * width, device=device) / (4 * width) ** 0.5
    mixer = weight, torch.randn(rule.rows, device=device), torch.ones(3, device=device)
    written, read, following, statistics = forward(streams, branches[0], gates[0], *mixer, rule)
    return {
        "forward": lambda: forward(streams, branches[0], gates[0], *mixer, rule),
        "backward": lambda: backward(streams, branches, gates, *mixer, statistics, written, read, following, rule),
    }


def milliseconds(step: Callable[[], Any], toy: bool) -> float:
    from triton.testing import do_bench_cudagraph

    if not toy:
        return float(do_bench_cudagraph(step, rep=30, return_mode="median"))
    start = time.perf_counter()
    step()
    return 1000 * (time.perf_counter() - start)


def copy_bytes_per_millisecond(toy: bool) -> float:
    source = torch.zeros(1 << (10 if toy else 28), dtype=torch.uint8, device="cpu" if toy else "cuda")
    target = torch.empty_like(source)
    return 2 * len(source) / milliseconds(lambda: target.copy_(source), toy)


def agree(actual: tuple[Any, ...], expected: tuple[Any, ...]) -> bool:
    return all((a - e).abs().max() <= 0.02 * e.abs().max() for a, e in zip(actual, expected, strict=True))


def search(table: dict[Any, Any], dtype: torch.dtype, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Try each kernel's candidates in turn, and leave the best in ``table``."""
    from triton.runtime.errors import OutOfResources

    from mhc_compile.kernels.triton import launches
    from mhc_compile.kernels.triton.tiles import Tile

    runs = steps(options.tokens, options.width, dtype, options.toy)
    expected = {direction: step() for direction, step in runs.items()}
    copy_rate = copy_bytes_per_millisecond(options.toy)
    for kernel, candidates in CANDIDATES.items():
        key, direction = (kernel, dtype.itemsize), "forward" if kernel in FORWARD_KERNELS else "backward"
        moved = STREAM_TRAFFIC[direction] * options.tokens * options.width * dtype.itemsize
        scaled = [Tile(tokens, columns * 2 // dtype.itemsize, *rest) for tokens, columns, *rest in candidates]
        best, fastest = table[key], float("inf")
        for tile in list(dict.fromkeys([best, *scaled]))[: 2 if options.toy else None]:
            table[key] = tile
            launches.cached.cache_clear()
            row = {"kernel": kernel, "itemsize": dtype.itemsize, "tile": tile._asdict(), "step": direction}
            try:
                right = agree(runs[direction](), expected[direction])
            except OutOfResources:
                yield row | {"problem": "does not fit"}
                continue
            if not right:
                yield row | {"problem": "wrong results"}
                continue
            taken = milliseconds(runs[direction], options.toy)
            yield row | {"milliseconds": taken, "of_copy_bandwidth": moved / taken / copy_rate}
            if taken < MARGIN * fastest:
                best, fastest = tile, taken
        table[key] = best
        launches.cached.cache_clear()


def show(rows: list[dict[str, Any]], title: str) -> None:
    table = Table("kernel", "bytes", "tile", "step", "ms", "of copy", title=title)
    for row in rows:
        result = (
            [row["problem"]] if "problem" in row else [f"{row['milliseconds']:.3f}", f"{row['of_copy_bandwidth']:.0%}"]
        )
        table.add_row(row["kernel"], str(row["itemsize"]), str(tuple(row["tile"].values())), row["step"], *result)
    Console(width=100).print(table)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--toy", action="store_true", help="run a tiny search on the CPU")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--output", type=Path, default=Path("results/tiles.json"))
    options = parser.parse_args()
    if options.toy:
        options.tokens, options.width = 2, 32
    elif not torch.cuda.is_available():
        parser.error("there is no GPU here; --toy runs the search in the interpreter")
    return options


def main() -> None:
    options = parse()
    if options.toy:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, so nothing above imports the kernels
    import triton

    from mhc_compile.kernels.triton import runtime, tiles

    chip = runtime.chip(torch.device("cpu" if options.toy else "cuda"))
    table, device = tiles.table(chip), "interpreter" if options.toy else torch.cuda.get_device_name()
    setting = {"device": device, "tokens": options.tokens, "width": options.width}
    versions = {"torch": torch.__version__, "triton": triton.__version__}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    rows: list[dict[str, Any]] = []

    def store(**more: Any) -> None:
        found = {"rows": rows, "table": tiles.table_name(chip), **more}
        options.output.write_text(json.dumps(setting | versions | found, indent=2))

    for dtype in (torch.bfloat16, torch.float32):
        for row in search(table, dtype, options):
            rows.append(row)
            store()  # a time limit may end the search
    winners = [f'("{kernel}", {itemsize}): Tile{tuple(tile)},' for (kernel, itemsize), tile in table.items()]
    store(winners=winners)
    show(rows, f"{device}, {options.tokens} tokens, C = {options.width}")
    print(f"{tiles.table_name(chip)} = {{", *(f"    {line}" for line in winners), "}", sep="\n")
    if any(row.get("problem") == "wrong results" for row in rows):
        raise SystemExit("Some tiles changed the results, which is a bug in a kernel or in Triton.")


if __name__ == "__main__":
    main()
