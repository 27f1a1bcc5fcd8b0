import json
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, log_of, train_until_crash, write_rows
from tiny_encoders import TOPICS, save_encoder

import smallforge
from smallforge.data.fields.annotation import Annotator
from smallforge.data.fields.batching import AugmentedRows, FieldRows
from smallforge.data.fields.decoding import log_probability, token_tags
from smallforge.data.fields.layout import Annotation, Span
from smallforge.data.fields.reader import FieldReader
from smallforge.data.rows.labelled import Labelled
from smallforge.tasks.field_loss import FieldLoss, layout_of
from smallforge.tasks.fields import FieldsTask

FAST = {"lr": 0.01, "device": "cpu", "batch_size": 16}


def orders(count=100, seed=0, filler=0):
    draw, rows = random.Random(seed), []
    for _ in range(count):
        pet, colour, n = (
            *(draw.choice(TOPICS[k]) for k in ("animal", "colour")),
            draw.randint(1, 99),
        )
        is_new, has_colour = draw.random() < 0.5, draw.random() < 0.7
        words = ["new" if is_new else "old", str(n), *["the"] * filler, *[colour] * has_colour, pet]
        answer = {
            "used": not is_new,
            "pet": {"kind": pet, "colour": colour if has_colour else None},
        }
        rows.append({"prompt": " ".join(words), "completion": answer | {"count": n}})
    return rows


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    data = write_rows(folder / "orders.jsonl", orders())
    smallforge.finetune(base, data, output_dir=folder / "run", max_steps=60, eval_every=60, **FAST)
    return smallforge.load(folder / "run")


def test_an_encoder_fills_in_nested_fields_of_new_rows(run):
    rows = orders(20, seed=1)
    scores = run.evaluate(write_rows(Path("test.jsonl"), rows), output="answers.jsonl")
    assert scores["exact_match"] == scores["macro_f1"] == 1 and not scores["confusions"]
    assert set(scores["per_field"]) == {"used", "pet.kind", "pet.colour", "count"}
    assert scores["baseline"]["name"] == "a CRF" and scores["baseline"]["exact_match"] > 0.8
    written = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
    assert [row["text"] for row in written] == [json.dumps(row["completion"]) for row in rows]


@pytest.mark.parametrize("options", [{}, {"lora": True, "batch_tokens": 100}])
def test_a_run_with_swapped_values_resumes_exactly(base, options):
    data = write_rows(Path("orders.jsonl"), orders(40))
    options = {"lr": 0.01, "device": "cpu", "max_steps": 7, "save_every": 3} | options
    smallforge.finetune(base, data, output_dir="whole", **options)
    train_until_crash(4, base=base, dataset=data, output_dir="broken", **options)
    smallforge.resume("broken")
    assert_same_weights("whole", "broken")


def test_the_loss_of_training_is_that_of_validation_however_rows_are_divided(run):
    rows = [Labelled(r["prompt"].title(), "") for r in orders(1, 2, filler=30) + orders(2, 3)]
    model, vocabulary = run.model.eval(), run.vocabulary
    annotator, tokenizer = Annotator(layout_of(model)), vocabulary.tokenizer
    answer = {"used": True, "pet": {"kind": "The"}}
    examples = FieldRows(rows, tokenizer, 16, [annotator.annotate(r.text, answer) for r in rows])
    assert examples.window_counts[0] > 2

    def loss(batch):
        return float(FieldLoss(model, vocabulary, 0)(batch, None, False)[0])

    with torch.no_grad():
        whole = examples.collate(np.arange(3))
        apart = sum(loss(examples.collate(np.array([key]))) for key in range(3))
        for batch in whole, whole.rounded(vocabulary.pad_id, 24):
            assert loss(batch) == pytest.approx(apart, rel=1e-4)
        assert loss(whole.unscored()) == 0
    readings = FieldReader(model.module, tokenizer.backend, 16).read([row.text for row in rows])
    validation = sum(
        log_probability(reading.logits, choices, token_tags(reading.offsets, spans))
        for reading, (choices, spans) in zip(readings, examples.annotations, strict=True)
    )
    assert -validation == pytest.approx(apart, rel=1e-4)


def test_answers_that_are_quoted_from_a_long_text_are_found_in_any_window(base):
    draw, rows = random.Random(0), []
    for n in range(100, 160):
        words = draw.choices(["the", "very", "some", "old"], k=30)
        words.insert(draw.randint(0, 30), str(n))
        rows.append({"prompt": " ".join(words) + "\nthat is", "completion": str(n)})
    data = write_rows(Path("questions.jsonl"), rows)
    smallforge.finetune(
        base, data, output_dir="run", seq_len=16, max_steps=20, eval_every=20, **FAST
    )
    assert log_of("run")[-1]["val_exact_match"] == 1 and log_of("run")[-1]["val_rows"] == 12


def test_what_was_found_is_said_and_answers_that_do_not_fit_are_counted(base, capsys):
    rows = orders(30)
    for n, row in enumerate(rows):
        row["completion"]["note"] = f"free text {n}"
    data = write_rows(Path("orders.jsonl"), rows)
    shown = smallforge.finetune(base, data, preview=True, **FAST)
    assert "⟦pet.kind: " in shown and "⟦used=" in shown
    said = " ".join(capsys.readouterr().err.split())
    assert "few values (1): used (2 values)." in said and "count (a number)" in said
    assert "24 of the 24 training rows" in said and "choose a generative base" in said
    free = [row | {"completion": {"note": row["completion"]["note"]}} for row in rows]
    with pytest.raises(smallforge.InputError, match=r"can learn no field.*generative base"):
        smallforge.finetune(base, write_rows(Path("free.jsonl"), free), dry_run=True, **FAST)


def test_an_answer_that_is_broken_json_is_named(base):
    rows = [*orders(12), {"prompt": "old 5 cat", "completion": '{"used": tru'}]
    with pytest.raises(smallforge.InputError, match=r"1 of 13 are not.*old 5 cat.*JSON breaks at"):
        smallforge.finetune(base, write_rows(Path("rows.jsonl"), rows), dry_run=True, **FAST)


def test_an_uncased_encoder_tells_words_apart_by_their_capitals(base):
    draw, rows = random.Random(0), []
    for _ in range(80):
        words, at = draw.sample(["cat", "dog", "red", "blue", "one", "two"], 4), draw.randrange(4)
        words[at] = words[at].title()
        rows.append({"prompt": " ".join(words), "completion": {"name": words[at]}})
    data = write_rows(Path("names.jsonl"), rows)
    smallforge.finetune(base, data, output_dir="run", max_steps=10, eval_every=10, **FAST)
    assert log_of("run")[-1]["val_exact_match"] == 1


def test_the_snippet_of_an_export_gives_the_answer_and_confidence_of_the_run(run, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    smallforge.export(run.path, "out")
    snippet = re.search(r"```python\n(.*?)```", Path("out/README.md").read_text(), re.DOTALL)[1]
    text, names = "Old 42 " + "the " * 70 + "Red [SEP] cat", {}
    exec(snippet.replace("Your text goes here.", text), names)
    [(answer, confidence)] = FieldsTask().answer(run.model.eval(), run.vocabulary, 64, [text], 8)
    assert (json.dumps(names["answer"]), names["confidence"]) == (
        answer,
        pytest.approx(confidence, abs=1e-4),
    )
    copies = "".join(file.read_text() for file in Path("out").rglob("*.py"))
    assert not re.search(r"(from|import) smallforge", copies)


def test_a_damaged_layout_is_refused(run, monkeypatch):
    stored = run.model.module.config.smallforge_layout
    monkeypatch.setattr(run.model.module.config, "smallforge_layout", stored | {"fields": []})
    with pytest.raises(smallforge.InputError, match="does not describe its fields"):
        FieldsTask().answer(run.model, run.vocabulary, 16, ["a cat"], 1)


def test_some_training_rows_lose_their_capitals_and_keep_their_spans(run):
    tokenizer = run.vocabulary.tokenizer
    rows, spans = [Labelled("Red Cat", "")] * 200, [Annotation((), (Span(4, 7, 0),))] * 200
    augmented, keys = AugmentedRows(rows, tokenizer, 16, spans, 0, seed=0), np.arange(200)
    written, trained = augmented.collate(keys), augmented.collate(keys + 200)
    assert written.source[:, 1:].any(axis=1).all()
    assert 0.7 < trained.source[:, 1:].any(axis=1).float().mean() < 0.9
    assert trained.targets.equal(written.targets)
