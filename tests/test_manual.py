import re

import nbformat
from helpers import ROOT
from nbclient import NotebookClient

from smallforge.config.reference import reference


def test_the_reference_of_settings_is_current():
    assert (ROOT / "docs/settings.md").read_text() == reference()


def test_links_in_the_manual_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


def test_the_notebook_runs_with_a_bar_and_a_plot():
    notebook = nbformat.read(ROOT / "examples/live_plot.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300).execute()
    kinds = {kind for output in notebook.cells[1].outputs for kind in output.get("data", {})}
    assert kinds >= {"image/png", "text/html"}
    assert notebook.cells[2].outputs[0].text.strip()
