import re
import subprocess
import sys
from collections import Counter
from functools import cache
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import nbformat
from helpers import ROOT
from markdown_it import MarkdownIt
from nbclient import NotebookClient


def test_the_generated_pages_are_current(tmp_path):
    """The generator also fails on a public function whose docstring is incomplete."""
    subprocess.run([sys.executable, ROOT / "scripts/reference", tmp_path], check=True)
    for name in ("commands.md", "python.md", "settings.md"):
        stored = (ROOT / "docs/reference" / name).read_text("utf-8")
        assert stored == (tmp_path / name).read_text("utf-8"), f"Run `make docs` to update {name}."


@cache
def parse_page(page):
    """The anchors that GitHub gives to a page's headings, and the targets of its links."""
    tokens = MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))
    anchors, targets, seen = set(), [], Counter()
    for before, token in pairwise(tokens):
        parts = token.children or []
        targets += filter(None, (part.attrGet("href") or part.attrGet("src") for part in parts))
        if before.type == "heading_open":
            title = "".join(part.content for part in parts)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            anchors.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return anchors, targets


def broken_links(page):
    broken = []
    for target in parse_page(page)[1]:
        url = urlsplit(target)
        if url.scheme:
            continue
        file = (page.parent / unquote(url.path)).resolve() if url.path else page
        has_anchor = url.fragment and file.suffix == ".md"
        if not file.exists() or (has_anchor and unquote(url.fragment) not in parse_page(file)[0]):
            broken.append(target)
    return broken


def test_links_in_the_manual_lead_to_a_file_and_a_heading():
    pages = (ROOT / "README.md", *(ROOT / "docs").rglob("*.md"))
    broken = [f"{page.relative_to(ROOT)}: {link}" for page in pages for link in broken_links(page)]
    assert not broken, "\n".join(broken)


def test_links_to_a_missing_file_or_heading_are_found(tmp_path):
    (tmp_path / "other.md").write_text(
        "# The `eval` key, again\n## Twice\n## Twice\n```\n# code\n```\n"
    )
    good = ["#here", "other.md#the-eval-key-again", "other.md#twice-1", "https://example.org/#a"]
    bad = ["#gone", "gone.md", "other.md#here", "other.md#twice-2", "other.md#code"]
    rows = "".join(f"| [link]({target}) |\n" for target in good + bad)
    (page := tmp_path / "page.md").write_text(f"# Here\n\n| links |\n| --- |\n{rows}")
    assert broken_links(page) == bad


def source_path(path):
    return next((p for p in (ROOT / "src/smallforge" / path, ROOT / path) if p.exists()), None)


def test_every_path_in_the_tour_exists_and_holds_the_name_put_in_it():
    tour = (ROOT / "docs/contributing.md").read_text()
    paths = re.findall(r"`([\w./-]+(?:/|\.(?:py|toml|yml|txt)))`", tour)
    assert len(paths) > 50 and [path for path in paths if not source_path(path)] == []
    for name, path in re.findall(r"`(\w+)`\s+in\s+`([\w/]+\.py)`", tour):
        defined = rf"(?m)^\s*(class {name}\b|def {name}\b|{name}\b.* = )"
        assert re.search(defined, source_path(path).read_text()), (name, path)


def test_source_paths_in_the_manual_and_in_the_source_exist():
    source = ROOT / "src/smallforge"
    packages = "|".join(folder.parent.name for folder in source.glob("*/__init__.py"))
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *source.rglob("*.py")):
        for path in re.findall(rf"`((?:{packages})/[\w/]+\.py)`", page.read_text("utf-8")):
            assert source_path(path), (page, path)


def test_the_notebook_runs_with_a_bar_and_a_plot():
    notebook = nbformat.read(ROOT / "examples/live_plot.ipynb", as_version=4)
    training = notebook.cells[1]
    training.source = training.source.replace("epochs=2", "epochs=2, set={'data.max_bytes': 30000}")
    NotebookClient(notebook, timeout=300).execute()
    kinds = {kind for output in notebook.cells[1].outputs for kind in output.get("data", {})}
    assert kinds >= {"image/png", "text/html"}
    assert notebook.cells[2].outputs[0].text.strip()
