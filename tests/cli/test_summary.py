"""What a run prints at its start and its end, and what eval leads with."""

import math
import re
import shlex
import time
from pathlib import Path

import pytest
import torch
from helpers import TINY, final_weights, log_of, write_rows
from sacrebleu import corpus_chrf

import smallforge
from smallforge.cli.scores import describe_scores
from smallforge.cli.summary import one_line
from smallforge.data.validation_rows import held_out_rows
from smallforge.evaluation.answers import Answer
from smallforge.evaluation.baselines import commonest_answer_scores
from smallforge.inference.sampling import Completion
from smallforge.jobs.samples import Question, write_examples
from smallforge.system.clock import awake


def cell(shown, name):
    return float(re.search(rf"^{re.escape(name)} +([\d.]+)", shown, re.MULTILINE)[1])


def test_a_run_is_told_in_words_and_its_next_commands_can_be_pasted(cli, text):
    shown = cli("train", dataset=text, max_steps=3, output_dir="my run's [red]", **TINY)
    opening = [line.split()[0] for line in shown.err.splitlines()[:5]]
    assert opening == ["Task", "Data", "Model", "Length", "Folder"]
    assert "text.txt" in shown.err and "3 steps" in shown.err and "=" not in shown.err
    order = ["this model", "(bigrams)", "A sample", "The model is in my run's [red]", "Try it"]
    assert sorted(order, key=shown.out.index) == order
    use, score = (shlex.split(line) for line in re.findall(r"it: +smallforge (.*)", shown.out))
    assert use[:2] == ["generate", "my run's [red]"]
    scored = cli(*score).out
    assert scored.startswith(f"Bits per byte: {cell(shown.out, 'this model'):.3f} on ")
    bigrams = "guessing from the token before (bigrams)"
    assert f" tokens, against {cell(shown.out, bigrams):.3f} for {bigrams}.\n" in scored
    assert cell(shown.out, "this model") > cell(shown.out, bigrams)
    assert "does not beat the baseline" in shown.out
    assert ("next tokens guessed" in scored, "accuracy" in scored) == (True, False)
    assert not re.search(r"^[CHR] ", scored, re.MULTILINE)


def test_the_sample_changes_no_result_and_adds_no_json_key(cli, text):
    options = TINY | {"dataset": text, "max_steps": 3, "set": {"model.dropout": 0.1}}
    assert "A sample" in cli("train", output_dir="shown", **options).out
    assert "overview" not in cli("train", output_dir="plain", json=True, **options).json
    torch.testing.assert_close(final_weights("shown"), final_weights("plain"), rtol=0, atol=0)
    assert log_of("shown")[-1]["val_loss"] == log_of("plain")[-1]["val_loss"]


def test_a_sample_is_cut_at_the_deadline():
    def slow(on_text):
        on_text("one")
        time.sleep(0.3)
        on_text(" two")
        return Completion("one two three", [], "stop")

    questions = [Question("count", None, slow)] * 2
    assert [each.text for each in write_examples(questions, awake() + 0.2)] == ["one two…"]
    assert [each.text for each in write_examples(questions[:1], math.inf)] == ["one two three"]


def test_answers_stand_beside_the_commonest_one_and_stay_text(cli):
    def rows(name, answers):
        found = [
            {"prompt": f"\x1b[2J[b]{name} {n}", "completion": a} for n, a in enumerate(answers)
        ]
        return write_rows(Path(f"{name}.jsonl"), found)

    data = {"dataset": rows("a", "yyn" * 9), "val_dataset": rows("b", "ynnn")}
    options = {"size": "tiny", "tokenizer": "byte", "set": {"evaluation.metric": "exact_match"}}
    shown = cli("train", max_steps=1, output_dir="run", **data, **options).out
    assert cell(shown, "always the commonest answer") == 0.25
    assert "\\x1b[2J[b]b " in shown and "\x1b" not in shown
    assert "smallforge eval run --answers" in shown
    scored = cli("eval", "run", answers=True, max_new_tokens=2, json=True).json
    assert scored["commonest_answer_exact_match"] == 0.25
    assert one_line("a\nTry it: rm") == "a ↵ Try it: rm"


def test_a_translator_stands_beside_copying(cli, translator):
    shown = cli("resume", translator).out
    pairs = held_out_rows(smallforge.load(translator).settings.data, whole=False)
    copied = corpus_chrf([pair.source for pair in pairs], [[pair.target for pair in pairs]])
    assert cell(shown, "copying the source") == pytest.approx(copied.score, abs=0.3)
    assert cell(shown, "this model") > 80
    source, expected = (re.search(rf"  {name} +(.*)", shown)[1] for name in ("source", "expected"))
    assert (source, expected) in pairs
    rows = [{"translation": {"en": "red cat", "de": "red cat"}}]
    given = write_rows(Path("same.jsonl"), rows)
    scored = cli("eval", translator, dataset=given, beam=1).out
    assert ", against 100.0 for copying the source.\n" in scored


def test_a_tuned_run_stands_beside_its_base_only_on_the_data_that_the_base_read(trained, text):
    tuned = smallforge.load(smallforge.finetune(trained, text, max_steps=1).run_dir)
    assert tuned.evaluate()["base_loss"] == pytest.approx(
        smallforge.load(trained).evaluate()["loss"], rel=1e-4
    )
    Path("other.txt").write_text("The red cat sleeps. " * 20)
    assert {"base_loss", "bzip2_bpb"} & tuned.evaluate("other.txt").keys() == {"bzip2_bpb"}


@pytest.mark.parametrize(
    ("references", "expected"),
    [
        ("ababb", {"commonest_answer_exact_match": 0.6}),
        ("abc", {"other_answer_exact_match": 0}),
        ("a", {}),
    ],
)
def test_without_training_answers_no_baseline_is_right_by_copying(references, expected):
    scores = commonest_answer_scores([Answer("", each, "") for each in references], [], None)
    assert {key: scores[key] for key in scores if "exact" in key} == expected


def test_the_headline_names_the_second_model_and_the_baseline():
    scores = {"pairs": 4, "pair_accuracy": 0.75, "shorter_sentence_accuracy": 0.5}
    shown = describe_scores(scores | {"against": {"pair_accuracy": 0.25}}, ["a", "b"], [])
    assert shown.startswith(
        "Pair accuracy: 0.750 on 4 pairs, against 0.500 for always the shorter sentence and "
        "0.250 for b."
    )


def test_eval_shows_stability_metrics_only_to_a_run_that_names_them():
    scores = {"loss": 2.0, "bpb": None, "C": 0.5, "H": 1.0, "R": 0.2}
    assert "C is" not in describe_scores(scores, ["run"], [])
    shown = describe_scores(scores, ["run"], ["C", "H", "R"])
    assert shown.startswith("Loss: 2.000.")
    assert (cell(shown, "C"), "C is coherence" in shown) == (0.5, True)
