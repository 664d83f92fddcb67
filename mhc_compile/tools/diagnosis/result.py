"""The result of ``diagnose``."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.console import Console, Group

from mhc_compile.tools.diagnosis import pictures, tables
from mhc_compile.tools.diagnosis.records import FIGURES, Chain, Site, largest

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    chains: list[Chain]

    @property
    def sites(self) -> list[Site]:
        return [site for chain in self.chains for site in chain.sites]

    @property
    def forward_gain(self) -> float:
        """The worst over every range of sites."""
        return self.worst("forward_gain")

    @property
    def backward_gain(self) -> float:
        """The worst over every range of sites."""
        return self.worst("backward_gain")

    def worst(self, figure: str) -> float:
        return largest(chain.worst(figure) for chain in self.chains)

    def scalars(self, prefix: str = "mhc/", sites: bool = True) -> dict[str, float]:
        """The figures as a flat dict for a logger: the model's worst, each chain's, and each site's."""
        worst = FIGURES[:-1]
        flat = {figure: self.worst(figure) for figure in worst}
        for index, chain in enumerate(self.chains):
            flat |= {f"chain{index}/{figure}": chain.worst(figure) for figure in worst}
            flat |= {f"chain{index}/contrast": chain.whole.contrast, f"chain{index}/spread": chain.sites[-1].spread}
            for site in chain.sites if sites else ():
                own = {figure: getattr(site, figure) for figure in (*FIGURES, "spread")}
                for gate in ("pre", "post"):
                    own |= {f"{gate}{stream}": value for stream, value in enumerate(getattr(site, gate).tolist())}
                flat |= {f"chain{index}/{site.name}/{key}": value for key, value in own.items()}
        return {prefix + key: value for key, value in flat.items()}

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw gain against depth, and heat maps of single and composed matrices. The suffix sets the format."""
        figure = pictures.draw(self.chains)
        if path is not None:
            pictures.save(figure, path)
        return figure

    def __rich__(self) -> Group:
        return Group(*(tables.chain_table(index, chain) for index, chain in enumerate(self.chains)))

    def __repr__(self) -> str:
        console = Console(width=120, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(self)
        return "\n".join(line.rstrip() for line in captured.get().splitlines())
