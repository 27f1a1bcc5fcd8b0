import html
import json
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import torch
from helpers import TINY, log_of, pairs, prose, write_rows

import smallforge
from smallforge.data.tokenization.tokenizer import Tokenizer
from smallforge.evaluation.answers import Answer, answer_tallies
from smallforge.evaluation.matching import is_exact
from smallforge.evaluation.tallies import Tally, judge
from smallforge.evaluation.translation import translation_scores

ROWS = [{"prompt": f"<b>{n}", "completion": '{"a": 1}'} for n in range(100)]


@pytest.fixture(scope="module")
def models(shared):
    """A base that has taken one step, and the same once it has learnt its one answer."""
    data, small = write_rows(shared / "json.jsonl", ROWS), {"seq_len": 32, "batch_size": 4}
    base, tuned = shared / "json-base", shared / "json-tuned"
    smallforge.train(data, size="tiny", tokenizer="byte", max_steps=1, output_dir=base, **small)
    choose = {"evaluation.metric": "exact_match", "evaluation.every": 20}
    smallforge.finetune(base, data, max_steps=40, lr=0.02, output_dir=tuned, set=choose, **small)
    return base, tuned


@pytest.mark.parametrize(
    ("text", "reference", "same"),
    [
        (" yes\n", "yes", True),
        ("Yes", "yes", False),
        ('{"b":[1.0, "é"],"a":null}', '{"a": null, "b": [1, "\\u00e9"]}', True),
        ('{"a": true}', '{"a": 1}', False),
        ('{"a": "1"}', '{"a": 1}', False),
        ("[1, 2]", "[2, 1]", False),
        ("0.10000000000000000001", "0.1", False),
        ("[" * 10**5, "[]", False),
        ("3.1", "3.10", False),
        ('{"a": 1, "a": 2}', '{"a": 2}', False),
    ],
    ids=range(10),
)
def test_exact_match_compares_json_as_values(text, reference, same):
    assert is_exact(text, reference) == same


def test_the_scores_of_answers_are_those_counted_by_hand_and_by_sacrebleu():
    texts = ['{"a":1}', "[NaN]", "the cat sat on a mat", "[]"]
    references = ['{"a": 1}', "[1]", "the cat sat on the mat", "[2]"]
    tallies = answer_tallies(list(map(Answer, texts, references, texts, ["stop"] * 3 + ["length"])))
    assert [tallies[n].value for n in ("exact_match", "valid_json", "stopped")] == [0.25, 0.5, 0.75]
    assert tallies["exact_match"].interval() == pytest.approx([0.0456, 0.6994], abs=1e-4)
    assert tallies["chrf"].value == pytest.approx(sacrebleu.corpus_chrf(texts, [references]).score)
    bleu = sacrebleu.corpus_bleu(texts, [references]).score
    assert translation_scores(texts, references, "en")["bleu"] == pytest.approx(bleu)


@pytest.mark.parametrize(("edge", "expected"), [(0, "inconclusive"), (0.3, "better")])
def test_equal_models_get_a_false_verdict_at_most_one_time_in_twenty(edge, expected):
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(30 if edge else 200):
        hard, tokens = rng.random(100), rng.integers(1, 200, 100)
        right = [Tally.mean_of(rng.random(100) < hard + gain) for gain in (edge, 0)]
        nats = (tokens * (3 * hard + rng.lognormal(0, 0.4, 100) - gain) for gain in (edge, 0))
        losses = [Tally(np.stack([n, tokens], axis=1), lower_is_better=True) for n in nats]
        verdicts.append([judge(*each)["verdict"] == expected for each in (right, losses)])
    assert (np.mean(verdicts, axis=0) >= (0.8 if edge else 0.95)).all()


def test_answers_are_scored_kept_judged_and_reported(models, cli):
    base, tuned = models
    rows = [
        *ROWS[:11],
        {"prompt": "<b>12", "completion": '{"a":1.0}'},
        ROWS[0] | {"completion": "2"},
    ]
    options = {"dataset": write_rows(Path("test.jsonl"), rows), "answers": True, "against": base}
    scores = cli("eval", tuned, output="answers.jsonl", json=True, **options).json
    found = [scores[key] for key in ("rows", "exact_match", "valid_json", "stopped")]
    assert (found, scores["against"]["exact_match"]) == ([13, 12 / 13, 1, 1], 0)
    assert (scores["verdict"], scores["compared_by"]) == ("better", "exact_match")
    kept = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
    assert [row["prompt"] for row in kept] == [row["prompt"] for row in rows]
    assert scores["failures"] == kept[-1:]
    assert cli("eval", tuned, output="test.jsonl", **options).status == 2
    shown = cli("eval", tuned, **options).out
    assert shown.startswith("Exact match: 0.923 on 13 rows, against 0.923 for TF-IDF")
    assert ("next tokens guessed" in shown, "accuracy" in shown) == (False, False)
    page = Path(smallforge.report(tuned, output="report.html")).read_text()
    assert all(html.escape(part) in page for part in ("<b>0", "is better than", "the base"))
    assert "<b>" not in page


def test_a_metric_chooses_the_best_weights_and_eval_agrees_with_it(models, text):
    scored = [row for row in log_of(models[1]) if "val_loss" in row]
    assert [scored[0]["val_exact_match"], scored[-1]["val_exact_match"]] == [0, 1]
    assert scored[-1]["best"]
    run = smallforge.load(models[1])
    scores = run.evaluate(
        score=lambda prompt, answer, reference: len(answer) + (prompt[:3] == "<b>")
    )
    assert (scores["exact_match"], scores["score"], scores["rows"]) == (1, 9, 20)
    with pytest.raises(smallforge.InputError, match="no prompts with answers"):
        run.evaluate(text, answers=True)
    with pytest.raises(smallforge.InputError, match="no score of text"):
        smallforge.train(text, set={"evaluation.metric": "exact_match"}, **TINY)


def test_an_export_scores_as_its_run_does(trained, translator):
    Path("a.txt").write_text(prose(60, seed=1))
    smallforge.export(trained, "export")
    scores = smallforge.load("export").evaluate("a.txt", against=trained)
    assert scores["loss"] == pytest.approx(scores["against"]["loss"], abs=1e-6)
    assert (scores["verdict"], scores["compared_by"]) == ("inconclusive", "loss")
    with pytest.raises(smallforge.InputError, match="--dataset"):
        smallforge.load("export").evaluate()
    smallforge.export(translator, "translates")
    languages = {"source_lang": "en", "target_lang": "de"}
    scores = smallforge.load("translates").evaluate(pairs(10, 1), against=translator, **languages)
    assert (scores["compared_by"], scores["difference"]) == ("chrf", 0)
    assert scores["bleu"] == scores["against"]["bleu"] > 0


def test_models_with_other_tokenizers_are_compared_in_bits_a_byte(trained):
    from transformers import GPT2Config, GPT2LMHeadModel

    tokenizer = Tokenizer.trained_on([prose()], 300)
    torch.manual_seed(0)
    shape = {"n_embd": 16, "n_layer": 1, "n_head": 1, "n_positions": 64}
    GPT2LMHeadModel(GPT2Config(vocab_size=tokenizer.vocab_size, **shape)).save_pretrained("hub")
    tokenizer.save(Path("hub"))
    Path("a.txt").write_text(prose(200, seed=1))
    scores = smallforge.load("hub").evaluate("a.txt", against=trained)
    difference = scores["bpb"] - scores["against"]["bpb"]
    assert (scores["compared_by"], scores["difference"]) == (
        "bpb",
        pytest.approx(difference, abs=0.01),
    )
    assert scores["verdict"] == ("worse" if difference > 0 else "better")
    own = smallforge.load(trained).evaluate(against="hub")
    assert own["against"]["bpb"] == pytest.approx(scores["bpb"], rel=0.05)


@pytest.mark.parametrize("rows", [3, 5, 12, 40])
def test_the_interval_holds_zero_exactly_when_the_verdict_is_inconclusive(rows):
    generator = np.random.default_rng(rows)
    for gain in (-1, -0.4, 0.35, 0.6, 3):
        other = generator.normal(5, 1, rows)
        own = other + gain + generator.normal(0, 1, rows)
        found = judge(Tally.mean_of(own), Tally.mean_of(other))
        low, high = found["difference_interval"]
        assert low <= found["difference"] <= high
        assert (low <= 0 <= high) == (found["verdict"] == "inconclusive")
