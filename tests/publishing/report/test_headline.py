"""The report begins with the score that the run ended with, beside its baseline."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, TINY

import smallforge
from smallforge.evaluation.task_scores import keep_validation
from smallforge.publishing.report.headline import headline, stored_headline
from smallforge.runs.folder import RunFolder

RELEASED = sorted(ROOT.glob("tests/fixtures/format-*/*/run.json"))


def test_the_report_begins_with_the_table_of_the_summary_and_needs_no_weights(cli, text):
    shown = cli("train", dataset=text, max_steps=2, output_dir="run", **TINY).out
    for file in Path("run").rglob("*.safetensors"):
        file.write_bytes(b"")
    page = smallforge.report("run").read_text()
    top = page.split("<section>")[1]
    own, bigrams = re.findall(r"(?m)^(this model|guessing.*\)) +([\d.]+) +([\d.]+)$", shown)
    for row in (own, bigrams):
        assert "".join(f"<td>{cell}</td>" for cell in row) in top
    assert f"does not beat the baseline: its loss is {own[2]}, against {bigrams[2]} for" in top
    Path("run/scores/baselines.json").write_text('{"bigrams": 3}')
    with pytest.raises(smallforge.InputError, match="damaged"):
        smallforge.report("run")


def test_labels_are_judged_by_the_test_that_training_stored(trained):
    folder = RunFolder(shutil.copytree(trained, "run"))
    scores = {"exact_match": 0.9, "exact_match_interval": [0.8, 0.95], "macro_f1": 0.7}
    baseline = scores | {"exact_match": 0.5, "name": "TF-IDF", "model_verdict": "better"}
    keep_validation(folder, scores | {"rows": 100, "examples": [], "baseline": baseline})
    verdict, (rows, _) = stored_headline(folder)
    assert verdict == "The model beats the baseline: 0.900 against 0.500 for TF-IDF, on 100 rows."
    assert [row[0] for row in rows[1:]] == ["this model", "TF-IDF"]


@pytest.mark.parametrize(
    ("task", "own", "rival", "said"),
    [
        ("text", {}, {"val_loss": 2.5}, "beats the baseline: its loss is 2.000, against 2.500"),
        ("text", {"val_loss": 3.5}, {"val_loss": 4}, "not beat .* 3.000 for the base"),
        ("chat", {"val_exact_match": 0.9}, {"val_exact_match": 0.2}, "beats"),
        ("chat", {"val_exact_match": 0.6}, {"val_exact_match": 0.5}, "could be chance"),
        ("translation", {"val_chrf": 9}, {"val_chrf": 17}, "not beat .* chrF is 9.0, against 17.0"),
        (
            "preferences",
            {"val_preference_accuracy": 0.4, "val_longer_answer_accuracy": 0.1},
            {},
            "not beat .* 0.500 for guessing",
        ),
    ],
)
def test_the_verdict_is_against_the_strongest_baseline(task, own, rival, said):
    best = {"val_loss": 2.0, "val_rows": 20} | own
    assert re.search(said, headline(task, best, best, {"val_loss": 3.0}, {"it": rival}).verdict())


@pytest.mark.parametrize("record", RELEASED, ids=lambda record: record.parent.name)
def test_a_run_of_an_earlier_release_has_a_headline(record):
    verdict, (rows, _) = stored_headline(RunFolder(record.parent))
    assert rows[1][0] == "this model"
    assert ("smallforge eval" in verdict) == (len(rows) == 2)
