import random
from pathlib import Path

import pytest
import torch
from helpers import sentence, write_rows

import smallforge
from smallforge import InputError


def rows(count=40):
    rng = random.Random(0)
    good = [sentence(rng, 1, 6) for _ in range(count)]
    return [{"sentence_good": text, "sentence_bad": text[::-1]} for text in good]


def by_hand(run, text):
    ids = torch.tensor([[run.tokenizer.eos_id, *run.tokenizer.encode(text)]])
    log_p = run.model(ids[:, :-1]).logits.log_softmax(-1)
    return log_p.gather(2, ids[:, 1:, None]).sum().item()


def test_the_accuracy_is_that_of_one_sentence_at_a_time_and_a_tie_counts_half(trained):
    run, rng = smallforge.load(trained), random.Random(1)
    pairs = [(sentence(rng, 1, 3), sentence(rng, 1, 3)) for _ in range(60)] + [("a", "a")]
    scores = run.evaluate([{"sentence_good": good, "sentence_bad": bad} for good, bad in pairs])
    wins = sum(0.5 if g == b else by_hand(run, g) > by_hand(run, b) for g, b in pairs)
    shorter = sum(0.5 if len(g) == len(b) else len(g) < len(b) for g, b in pairs)
    assert scores["pair_accuracy"] == pytest.approx(wins / 61)
    assert scores["shorter_sentence_accuracy"] == pytest.approx(shorter / 61)
    low, high = scores["pair_accuracy_interval"]
    assert 0.2 < high - low < 0.26


def test_a_model_prefers_its_language_and_any_table_gives_the_same(cli, trained):
    clean = cli("eval", trained, dataset=write_rows(Path("a.jsonl"), rows()), json=True).json
    assert (clean["pairs"], clean["pair_accuracy"] > 0.9) == (40, True)
    lines = [f"{row['sentence_bad']};{row['sentence_good']}\r\n" for row in rows()]
    Path("a.csv").write_text(
        "".join(["\ufeffGrammar\r\nSentence_Bad;Sentence_Good\r\n;\r\n", *lines])
    )
    assert cli("eval", trained, dataset="a.csv", json=True).json == clean


def test_a_row_of_another_kind_among_pairs_is_named(trained):
    with pytest.raises(InputError, match=r"line 3: .*sentence_bad"):
        smallforge.load(trained).evaluate([*rows(2), {"sentence_good": "a cat"}])
