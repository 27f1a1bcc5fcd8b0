import csv
import json
from collections import Counter
from pathlib import Path

import pytest
from helpers import assert_same_weights, log_of, train_until_crash, write_rows
from tiny_encoders import TOPICS, save_encoder, topic_rows

import smallforge
from smallforge import InputError
from smallforge.data.labelled import training_rows

QUICK = {"max_steps": 6, "lr": 5e-3, "device": "cpu"}


@pytest.fixture(scope="module")
def base(shared):
    return save_encoder(shared / "tiny-bert")


@pytest.fixture(scope="module")
def topics(shared):
    with (shared / "topics.csv").open("w", newline="") as file:
        rows = [("Text", "Kind"), *(row.values() for row in topic_rows(60))]
        csv.writer(file).writerows(rows)
    return shared / "topics.csv"


@pytest.fixture(scope="module")
def classifier(shared, base, topics):
    return smallforge.finetune(
        base, topics, output_dir=shared / "topics", **QUICK | {"max_steps": 70}
    )


def test_an_encoder_learns_labels_and_its_summary_has_their_scores(classifier):
    scores = classifier.task_scores
    assert log_of(classifier.run_dir)[0]["val_exact_match"] < 0.9 < scores["exact_match"]
    assert scores["per_label"].keys() == TOPICS.keys()
    assert scores["mean_confidence"] == pytest.approx(scores["exact_match"], abs=0.03)
    assert scores["baseline"]["exact_match"] == 1  # one word decides, which TF-IDF sees at once
    assert "does not beat the baseline" in classifier.advice[0]
    again = smallforge.load(classifier.run_dir).evaluate()
    for key in ("rows", "exact_match", "per_label", "baseline"):
        assert again[key] == scores[key]


def test_eval_scores_each_label_without_being_asked_for_answers(classifier, cli):
    rows = [("the old cat", "animal"), ("a new dog", "colour"), ("a very red", "colour")]
    rows.append(("some old two", "plant"))
    test = write_rows(Path("test.jsonl"), [{"text": t, "kind": label} for t, label in rows])
    scores = cli("eval", classifier.run_dir, "--json", dataset=test).json
    assert scores["exact_match"] == scores["baseline"]["exact_match"] == 0.5
    colour = {"precision": 1, "recall": 0.5, "f1": pytest.approx(2 / 3), "support": 2}
    assert scores["per_label"]["colour"] == colour
    assert scores["macro_f1"] == pytest.approx((2 / 3 + 2 / 3 + 0 + 0) / 4)
    assert {"reference": "plant", "prediction": "number", "count": 1} in scores["confusions"]
    shown = cli("eval", classifier.run_dir, dataset=test).out
    assert "predicted instead" in shown and "a new dog" in shown and "baseline exact_match" in shown
    page = Path(smallforge.report(classifier.run_dir, output="report.html")).read_text()
    assert "precision" in page and "predicted instead" in page and "TF-IDF" in page


def test_text_column_chooses_the_text_to_label_without_a_warning(base, cli):
    rows = [{"about": row["text"], "who": "x", "team": row["label"]} for row in topic_rows(10)]
    flags = {"text_column": "about", "response_column": "team", "dry_run": True}
    shown = cli("finetune", base, dataset=write_rows(Path("teams.jsonl"), rows), **flags)
    assert "The text is in the column about" in shown.err and "no effect" not in shown.err
    assert "Estimates for the whole run" in shown.out


def test_an_encoder_writes_no_text(classifier, base, cli):
    assert "encoder" in cli("generate", classifier.run_dir, prompt="the").err
    assert "encoder" in cli("chat", classifier.run_dir, prompt="the").err
    texts = write_rows(Path("texts.jsonl"), [{"text": f"the cat {n}"} for n in range(30)])
    with pytest.raises(InputError, match="not causal"):
        smallforge.finetune(base, texts, **QUICK)


@pytest.mark.parametrize(
    ("model_type", "lora"), [("bert", False), ("distilbert", True), ("roberta", False)]
)
def test_a_run_resumes_exactly_and_exports_as_a_stock_classifier(model_type, lora, topics):
    from transformers import pipeline

    options = QUICK | {"base": save_encoder("base", model_type), "dataset": topics, "lora": lora}
    options |= {"save_every": 2, "set": {"model.dropout": 0.1}}
    smallforge.train(output_dir="whole", **options)
    train_until_crash(3, output_dir="broken", **options)
    smallforge.resume("broken")
    assert_same_weights("whole", "broken")

    smallforge.export("whole", "exported", dtype="f32")
    assert not list(Path("exported").glob("*.py"))
    for model in ("whole", "exported"):
        smallforge.load(model).evaluate(topics, output=f"{model}.jsonl")
    ours, reopened = (
        list(map(json.loads, Path(f"{name}.jsonl").read_text().splitlines()))[::20]
        for name in ("whole", "exported")
    )
    stock = pipeline("text-classification", "exported")([r["prompt"] for r in ours], batch_size=4)
    for row, again, theirs in zip(ours, reopened, stock, strict=True):
        assert row["text"] == again["text"] == theirs["label"]
        assert [again["confidence"], theirs["score"]] == pytest.approx(
            [row["confidence"]] * 2, abs=1e-3
        )


def test_labels_of_any_json_type_are_learnt_and_a_single_row_stays_in_training(base, capsys):
    labels = {"animal": 0, "colour": True, "number": ["a", 1]}
    rows = [row | {"label": labels[row["label"]]} for row in topic_rows(12)]
    rows += [{"text": "the " * 80, "label": "rare"}]
    run = smallforge.load(
        smallforge.finetune(base, write_rows(Path("r.jsonl"), rows), **QUICK).run_dir
    )
    assert run.model.task_head.labels == ["0", '["a", 1]', "rare", "true"]
    assert Counter(row.answer for row in training_rows(run.settings.data))["rare"] == 1
    said = capsys.readouterr().err
    assert "only one training row: 1, such as 'rare'" in said and "1 were cut to 64 tokens" in said


def test_a_changed_label_is_changed_data(base):
    rows, file = topic_rows(12), Path("r.jsonl")
    train_until_crash(3, base=base, dataset=write_rows(file, rows), output_dir="run", **QUICK)
    write_rows(file, [row | {"label": row["label"].upper()} for row in rows])
    with pytest.raises(InputError, match="data has changed"):
        smallforge.resume("run")


def test_a_budget_reads_every_label_and_a_run_or_export_is_a_base(classifier, topics):
    plan = smallforge.finetune(classifier.run_dir, topics, max_minutes=1e-5, dry_run=True)
    assert plan.settings.data.max_bytes is None and plan.settings.training.task == "labels"
    smallforge.export(classifier.run_dir, "exported", dtype="f32")
    first = [
        smallforge.finetune(each, topics, **QUICK | {"max_steps": 1}).initial_val_loss
        for each in (classifier.run_dir, "exported")
    ]
    assert first[0] == pytest.approx(first[1]) and first[0] < classifier.initial_val_loss


def test_one_label_is_refused_and_the_preview_shows_labels(base, topics):
    assert "[SEP] ⟦animal⟧" in smallforge.finetune(base, topics, preview=True)
    same = write_rows(Path("r.jsonl"), [row | {"label": "x"} for row in topic_rows(5)])
    with pytest.raises(InputError, match="two labels or more"):
        smallforge.finetune(base, same, **QUICK)


def test_a_causal_model_learns_the_text_and_names_the_flag(capsys):
    rows = write_rows(Path("r.jsonl"), topic_rows())
    plan = smallforge.train(rows, size="tiny", tokenizer="char", seq_len=8, dry_run=True)
    assert plan.settings.training.task == "text"
    assert "--task labels" in capsys.readouterr().err


def test_a_study_tunes_an_encoder(base, topics):
    study = smallforge.tune(topics, base=base, trials=2, max_steps=4, output_dir="study")
    assert [trial["state"] for trial in study["trials"]] == ["complete"] * 2
