import csv
import json
import math
from pathlib import Path

import pytest
import torch
from helpers import WORDS, in_german, write_rows
from tiny_encoders import save_encoder, topic_rows

import smallforge
from smallforge.data.chat.format import ChatFormat

SMALL = {"size": "tiny", "tokenizer": "byte", "seq_len": 64, "device": "cpu", "max_steps": 1}


@pytest.fixture(scope="module")
def signs(shared):
    """Its labels look like formulas, and it was trained on a column of an unusual name."""
    rows = [{"note": f"{a} {b}", "sign": "=A1" if a < b else "@b"} for a in WORDS for b in WORDS]
    columns = {"prompt_column": "note", "response_column": "sign"}
    smallforge.train(rows, task="labels", output_dir=shared / "signs", **columns, **SMALL)
    return shared / "signs"


def lines_of(text):
    return [json.loads(line) for line in text.splitlines()]


def test_rows_keep_their_order_and_columns_whatever_the_batches(signs, cli, tmp_path):
    rows = [{"id": n, "note": "cat " * (n * 7 % 5 + 1), "more": {"a": [None]}} for n in range(35)]
    rows[3] = {"note": "", "late": "é"}
    write_rows(tmp_path / "in.jsonl", rows)
    done = cli("predict", signs, input="in.jsonl", batch_size=1)
    one, many = lines_of(done.out), smallforge.predict(signs, rows)
    assert [{k: row[k] for k in list(row)[:-2]} for row in one] == rows
    assert [row["prediction"] for row in one] == [row["prediction"] for row in many]
    assert [r["confidence"] for r in one] == pytest.approx(
        [r["confidence"] for r in many], abs=1e-3
    )
    assert (one[3]["prediction"], one[3]["confidence"]) == ("", 0)
    assert "in.jsonl, line 4" in done.err


def test_a_csv_stays_text_in_a_spreadsheet_and_loses_no_column(signs, cli):
    table = '\ufeffTicket ID,Note,Prediction,=sum\r\n007,"=cmd(),\n2",old,-1.5\r\n'
    Path("in.csv").write_text(table, encoding="utf-8", newline="")
    assert cli("predict", signs, input="in.csv", output="out.csv", json=True).json["rows"] == 1
    with open("out.csv", encoding="utf-8", newline="") as file:
        header, row = csv.reader(file)
    assert header[:4] == ["\ufeffTicket ID", "Note", "previous_Prediction", "'=sum"]
    assert header[4:] == ["prediction", "confidence"]
    assert row[:4] == ["007", "'=cmd(),\n2", "old", "-1.5"] and row[4] in ("'=A1", "'@b")


def test_a_csv_in_a_windows_encoding_comes_back_with_the_mark_that_excel_needs(signs, cli):
    Path("in.csv").write_text("Our orders\n\nid;note\n1;Zoë\n", "cp1252")
    shown = cli("predict", signs, input="in.csv", output="out.csv", encoding="cp1252")
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbfid,note,")
    assert shown.err.count("The header of") == 1


def test_the_output_is_a_training_file(signs):
    Path("texts.txt").write_text("".join(f"{word} {n}\n" for n, word in enumerate(WORDS * 3)))
    assert smallforge.predict(signs, "texts.txt", "out.jsonl") == []
    columns = {"prompt_column": "text", "response_column": "prediction"}
    assert smallforge.train("out.jsonl", output_dir="small", **columns, **SMALL).steps == 1


def test_fields_from_columns_come_back_as_columns_that_train_again(tmp_path):
    rows = [[row["text"], row["label"], ""] for row in topic_rows(10)]
    rows[::2] = [[f"{text} 7", kind, "7"] for text, kind, _ in rows[::2]]
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([["Text", "Kind", "Confidence"], *rows])
    columns = {"prompt_column": "Text", "response_column": "Kind,Confidence", "max_steps": 1}
    base = save_encoder(tmp_path / "base", "bert")
    run = smallforge.finetune(base, "rows.csv", output_dir="run", **columns).run_dir
    smallforge.predict(run, "rows.csv", "out.tsv")
    with open("out.tsv", encoding="utf-8", newline="") as file:
        found = list(csv.DictReader(file, delimiter="\t"))
    assert list(found[0]) == [
        *("Text", "previous_Kind", "previous_Confidence"),
        *("Kind", "field_Confidence", "prediction", "confidence"),
    ]
    assert [list(row.values())[:3] for row in found] == rows
    for row in found:
        answer = {"Kind": row["Kind"], "Confidence": row["field_Confidence"] or None}
        assert json.loads(row["prediction"]) == answer
    columns["response_column"] = "Kind,field_Confidence"
    assert smallforge.finetune(base, "out.tsv", output_dir="again", **columns).task_scores
    assert list(smallforge.predict(run, ["a cat"])[0]) == ["text", "prediction", "confidence"]


def test_uncalibrated_confidence_is_the_probability_of_the_answer(signs):
    run = smallforge.load(signs)
    run.call = run.call.model_copy(update={"calibration": None})
    [row] = smallforge.predict(run, ["red cat"])
    turns = [{"role": "user", "content": "red cat"}]
    [(ids, is_answer)] = ChatFormat(run.tokenizer).encode_many(
        [[*turns, {"role": "assistant", "content": row["prediction"]}]]
    )
    with torch.no_grad():
        states = run.model.features(torch.tensor(ids[None, :-1]), None).states
        each = run.model.head(states)[0, :, : run.tokenizer.vocab_size].log_softmax(-1)
    total = each[range(len(ids) - 1), ids[1:]][is_answer[1:]].sum()
    assert math.log(row["confidence"]) == pytest.approx(float(total), abs=0.01)


def test_a_translator_is_surer_of_what_it_knows(translator):
    known, odd = smallforge.predict(translator, [{"en": "red cat"}, {"en": "xq zzz 17 kk"}])
    assert known["prediction"] == in_german("red cat")
    assert 1 >= known["confidence"] > odd["confidence"] > 0


def test_an_encoder_predicts_what_eval_scores(tmp_path):
    rows = topic_rows()
    smallforge.finetune(
        save_encoder(tmp_path / "base", "bert"), rows, output_dir="run", max_steps=2
    )
    found, scores = smallforge.predict("run", rows), smallforge.load("run").evaluate(rows)
    right = [row["prediction"] == str(row["label"]) for row in found]
    assert sum(right) / len(rows) == pytest.approx(scores["exact_match"])
    mean = sum(row["confidence"] for row in found) / len(rows)
    assert mean == pytest.approx(scores["mean_confidence"], abs=1e-3)


def test_bad_input_is_refused_before_anything_is_written(signs, trained, cli):
    Path("in.jsonl").write_text('{"note": "cat"}\n{"other": "dog"}\n')
    for model, name, cause in [
        (signs, "out.csv", "in.jsonl, line 2"),
        (signs, "out.xlsx", "does not write .xlsx"),
        (trained, "out.csv", "Use generate"),
    ]:
        done = cli("predict", model, input="in.jsonl", output=name)
        assert done.status == 2 and cause in done.err and not Path(name).exists()
