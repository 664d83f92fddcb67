"""The Python snippets of the README and the docs run as they stand, and the links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from tests import ROOT

GUIDES = [ROOT / folder / "README.md" for folder in ("benchmarks", "simulator")]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted([*ROOT.glob("docs/*.md"), *GUIDES])]


def snippets(page):
    return re.findall(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


RUN = [pytest.param(PAGES[0], marks=pytest.mark.inductor), *filter(snippets, PAGES[1:])]


@pytest.mark.parametrize("page", RUN, ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text("\n".join(snippets(page)), encoding="utf-8")
    assert "torch" in runpy.run_path("page.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
