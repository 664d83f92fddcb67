import ast
import json
from html.parser import HTMLParser

import torch
from torch import nn

from mhc_compile.tools.report import explain
from tests.models import Net, inputs

NAME = "<i>[bold]&'/x"


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 5)

    def forward(self, x):
        x = x + x.tanh()  # <u>[/red]</u>
        return x + self.layer(x)  # <em>[/red]</em>


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_save_writes_the_stages_the_json_and_a_page_that_loads_nothing(tmp_path):
    folder = tmp_path / "new" / "report"
    report = explain(Net(2), inputs(), recompute=2)
    page = Page(report.save(folder).read_text(encoding="utf-8"))
    assert json.loads((folder / "report.json").read_text()) == json.loads(report.to_json())
    stages = sorted(folder.glob("*.py"))
    assert [path.stem.rpartition("_")[2] for path in stages] == ["captured", "rewrite", "fuse", "recompute"]
    assert all(ast.parse(path.read_text()).body for path in stages)
    assert "+" in (folder / "graph0_2_fuse.diff").read_text()

    assert page.attributes.count(("class", "branch")) == 2 * 4  # before and after
    assert all(text in page.text for text in ("blocks.1.mhc1", "Segment 1", "x = x + self.attn(x)", "write_read"))
    assert not {"script", "link", "img"} & set(page.tags) and "url(" not in page.text

    (folder / "notes.py").write_text("mine")
    explain(lambda x: x * 2, inputs()).save(folder)
    assert sorted(path.name for path in folder.glob("*.py")) == ["graph0_0_captured.py", "notes.py"]


def test_names_and_source_lines_stay_text(tmp_path):
    model = nn.Sequential()
    model.add_module(NAME, Awkward())
    report = explain(model, torch.randn(2, 5))
    for html in (report.save(tmp_path).read_text(encoding="utf-8"), report._repr_html_()):
        page = Page(html)
        assert not {"i", "u", "em"} & set(page.tags)
        assert all(text in page.text for text in (NAME, "<em>[/red]</em>", "<u>[/red]</u>"))
    assert all(text in str(report) for text in (NAME, "<em>[/red]</em>", "<u>[/red]</u>"))
    assert all(path.is_file() for path in tmp_path.iterdir())
    assert "html" not in Page(report._repr_html_()).tags
