"""The report that ``explain`` returns."""

import io
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mhc_compile.tools.report.findings import Findings

if TYPE_CHECKING:
    from rich.console import RenderableType

_STAGE_FILE = re.compile(r"graph\d+_\d_(captured|rewrite|fuse|recompute)\.(py|diff)")


@dataclass(repr=False)
class Report(Findings):
    """Prints as tables, and shows as a page in a notebook."""

    def to_dict(self) -> dict[str, Any]:
        graphs = [{"runs": graph.runs} for graph in self.graphs]
        return {
            "model": self.model,
            "model_parameters": self.model_parameters,
            **super().to_dict(),
            "forward_bytes_per_token": self.forward_bytes_per_token,
            "backward_bytes_per_token": self.backward_bytes_per_token,
            "graphs": graphs,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_html(self) -> str:
        """One self-contained page that draws the model before and after."""
        from mhc_compile.tools.report import page

        return page.render(self, whole=True)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the page, the JSON, the tables and each graph's stages, replacing an earlier report there.

        Returns the page's path.
        """
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        files = {"report.html": self.to_html(), "report.json": self.to_json() + "\n", "report.txt": f"{self}\n"}
        for graph in self.graphs:
            for number, stage in enumerate(graph.stages):
                files[f"graph{graph.index}_{number}_{stage}.py"] = graph.code(stage)
                if stage in graph.diffs:
                    files[f"graph{graph.index}_{number}_{stage}.diff"] = graph.diffs[stage]
        for path in folder.iterdir():
            if _STAGE_FILE.fullmatch(path.name):
                path.unlink()
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
        return folder / "report.html"

    def _repr_html_(self) -> str:
        from mhc_compile.tools.report import page

        return page.render(self, whole=False)

    def __rich__(self) -> "RenderableType":
        from mhc_compile.tools.report import tables

        return tables.render(self)

    def __repr__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=140, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
