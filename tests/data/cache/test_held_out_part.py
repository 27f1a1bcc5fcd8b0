"""Runs with different budgets are scored on the same text, and say which."""

import json
from pathlib import Path

import pytest
from helpers import TINY, write_rows

import smallforge
from smallforge.config.settings import DataSettings
from smallforge.data.cache import validation_split
from smallforge.planning.rules.corpus import load_corpus


def numbered(start, stop):
    return [f"line {n:05} of the text\n" for n in range(start, stop)]


def lines_read(dataset, max_bytes, **more):
    corpus = load_corpus(
        DataSettings(dataset=dataset, tokenizer="byte", max_bytes=max_bytes, **more)
    )
    texts = (corpus.vocabulary.tokenizer.decode(s.ids.tolist()) for s in (corpus.train, corpus.val))
    return [[word for word in text.split() if word.isdigit() and len(word) == 5] for text in texts]


@pytest.fixture(params=["file", "files", "rows", "chats"])
def dataset(request):
    """Those with several rows or files end with copies of their first ones."""
    lines = numbered(0, 3000)
    if request.param == "file":
        Path("data.txt").write_text("".join(lines))
        return "data.txt"
    if request.param == "files":
        Path("data").mkdir()
        for n, at in enumerate((0, 1000, 2000, 0)):
            Path(f"data/{n}.txt").write_text("".join(lines[at : at + 1000]))
        return "data"
    lines = lines[:600] + lines[:300]
    keys = ["text"] if request.param == "rows" else ["prompt", "completion"]
    return str(write_rows(Path("data.jsonl"), [dict.fromkeys(keys, line) for line in lines]))


def test_the_held_out_part_is_that_of_the_whole_source_however_much_is_trained_on(dataset):
    whole, held = lines_read(dataset, None)
    for max_bytes in (3000, 12_000, 68_000):
        train, val = lines_read(dataset, max_bytes)
        assert val == held and not set(train) & set(val)
        assert train == whole[: len(train)] and 0 < len(train) <= max_bytes / 20


def test_a_large_source_holds_out_of_its_beginning_and_is_trained_on_past_that(
    dataset, monkeypatch
):
    monkeypatch.setattr(validation_split, "_HELD_OUT_OF", 30_000)
    sizes = (3000, 19_000) if dataset.endswith("l") else (3000, 68_000)
    (little, held), (much, again) = (lines_read(dataset, size) for size in sizes)
    assert held == again and not set(much) & set(held)
    assert max(little) < max(much) > max(held)


def test_validation_data_is_cut_alike_for_every_budget_and_that_is_said(monkeypatch):
    monkeypatch.setattr(validation_split, "VAL_BYTES", 2000)
    Path("train.txt").write_text("".join(numbered(0, 2000)))
    Path("val.txt").write_text("".join(numbered(2000, 3000)))
    options = TINY | {"val_dataset": "val.txt", "max_steps": 1, "tokenizer": "byte"}
    first, second = (
        smallforge.train("train.txt", set={"data.max_bytes": size}, **options).validation
        for size in (5000, 30_000)
    )
    assert first == second
    assert (first["partial"], first["held_out"], first["bytes"]) == (True, False, 2000)


def test_a_report_of_several_runs_says_whether_their_losses_compare(cli, text):
    def run(name, **more):
        options = TINY | {"max_steps": 1, "tokenizer": "byte", "output_dir": name} | more
        return cli("train", dataset=text, json=True, **options).json["validation"]

    whole = run("whole")
    assert run("less", set={"data.max_bytes": 2000}) == whole
    assert (whole["partial"], whole["held_out"]) == (False, True)
    assert run("part", set={"evaluation.max_tokens": 200})["partial"]
    run("char", tokenizer="char")
    same, part, char = (smallforge.report("whole", n).read_text() for n in ("less", "part", "char"))
    assert "whole, less: scored on all of the text held out of" in same
    assert 'class="warning"' not in same
    assert "losses do not compare" in part and "go by bits per byte" in char
    record = json.loads(Path("less/run.json").read_text())
    del record["validation"]  # as in format 1
    Path("less/run.json").write_text(json.dumps(record))
    assert "may not have been scored" in smallforge.report("whole", "less").read_text()
