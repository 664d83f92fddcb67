"""What was decided for a model, as plain data. The logs, the tables, the JSON and the page all show these."""

from dataclasses import asdict, dataclass, field
from pathlib import PurePath
from typing import Any


@dataclass(frozen=True)
class Add:
    """An add in the model's code."""

    module: str  # the path of the module that holds it; "" for the model itself
    module_type: str
    file: str
    line: int
    code: str
    graph: int | None  # None where Dynamo leaves it out, and it runs eagerly

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}: {self.code}"

    @property
    def location(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"

    @property
    def label(self) -> str:
        return self.module or f"({self.module_type})"


@dataclass(frozen=True)
class Site(Add):
    """An add that becomes a write and a read."""

    chain: int
    position: int
    resumes: bool  # its streams come from an earlier graph, or from eager code
    branch: str | None  # the child of ``module`` that runs the branch's last layer, where one does
    trunk: tuple[str, ...]  # the kinds of op that the streams pass through on their way here
    width: int
    streams: int
    mixing: str
    single_pass: bool
    dtype: str  # of the streams
    kernels: str
    mixer: str  # its state-dict keys, less _weight, _bias and _scale; if spelled, the module that computes its gates
    opening_mixer: str | None  # the same, where the chain opens here
    block: int | None  # None where the graph has no backward
    static: bool = False
    spelled: bool = False  # the model's own code has this connection, which gets the kernels and no mixer

    @property
    def kind(self) -> str:
        before = "static, " * self.static + "single-pass, " * self.single_pass
        return f"{before}{self.mixing} mixing{', hand-written in the model' * self.spelled}"


@dataclass(frozen=True)
class Skipped(Add):
    """An add that looked like a residual, and stays plain."""

    reason: str


@dataclass(frozen=True)
class Block:
    """Consecutive sites whose backward starts from one copy of the streams."""

    chain: int
    positions: tuple[int, ...]
    saved_bytes: int | None  # kept for the backward beyond the plain model; None if it depends on data
    bytes_without_recompute: int | None
    formula: str  # saved_bytes in the graph's symbolic sizes


@dataclass
class Decisions:
    """Sites and blocks are in execution order."""

    sites: list[Site] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    breaks: list[str] = field(default_factory=list)  # each with its source line and cause
    mixers: int = 0
    added_parameters: int = 0

    @property
    def chains(self) -> list[list[Site]]:
        chains: dict[int, list[Site]] = {}
        for site in self.sites:
            chains.setdefault(site.chain, []).append(site)
        return list(chains.values())

    @property
    def saved_bytes(self) -> int | None:
        """The predicted memory that the backward keeps beyond the plain model's."""
        return _total([block.saved_bytes for block in self.blocks])

    @property
    def bytes_without_recompute(self) -> int | None:
        return _total([block.bytes_without_recompute for block in self.blocks])

    def to_dict(self) -> dict[str, Any]:
        chains: dict[int, list[int]] = {}
        for index, site in enumerate(self.sites):
            chains.setdefault(site.chain, []).append(index)
        return {
            "sites": [{**asdict(site), "source": site.source} for site in self.sites],
            "chains": list(chains.values()),
            "skipped": [{**asdict(add), "source": add.source} for add in self.skipped],
            "blocks": [asdict(block) for block in self.blocks],
            "breaks": self.breaks,
            "mixers": self.mixers,
            "added_parameters": self.added_parameters,
            "saved_bytes": self.saved_bytes,
            "bytes_without_recompute": self.bytes_without_recompute,
        }


def _total(sizes: list[int | None]) -> int | None:
    return None if None in sizes else sum(filter(None, sizes))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def readable_bytes(size: int | None) -> str:
    if size is None:
        return "a size that depends on the data"
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size} B"


def span(positions: tuple[int, ...]) -> str:
    return f"{positions[0]} to {positions[-1]}" if positions[1:] else str(positions[0])
