import random
import string
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, write_rows

import smallforge
from smallforge.config.settings import DataSettings
from smallforge.data.overlap import measure_overlap
from smallforge.data.stored import Corpus, Stored
from smallforge.data.tokenization.tokenizer import Tokenizer
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.planning.rules.corpus import load_corpus
from smallforge.publishing.card import model_card
from smallforge.runs.folder import RunFolder
from smallforge.runs.scored_text import overlap_warning

WARNING = "of the validation text also occurs in the training text"


def letters(size, seed):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=size))


def lines(count, seed):
    return "".join(letters(49, f"{seed}-{n}") + "\n" for n in range(count))


def overlap_of(train, val=None, **options):
    def saved(name, data):
        if isinstance(data, str):
            Path(f"{name}.txt").write_text(data)
            return f"{name}.txt"
        return data and str(write_rows(Path(f"{name}.jsonl"), data))

    files = {"dataset": saved("a", train), "val_dataset": saved("b", val)}
    return measure_overlap(load_corpus(DataSettings(**files, tokenizer="byte", **options))).share


@pytest.mark.parametrize(("copied", "share"), [(0, 0), (1, 0), (25, 0.25), (100, 1)])
def test_overlap_is_the_share_of_validation_text_in_long_matches(copied, share):
    val = lines(100, "val")
    train = lines(100, 1) + val[: 50 * copied] + lines(100, 2)
    assert overlap_of(train, val) == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("times", [2, 8])
def test_a_file_that_repeats_its_text_overlaps_with_itself(times):
    assert overlap_of(lines(600, 0) * times) > 0.99


def chat(number, system="You are the assistant of a bank, and you answer politely. " * 2):
    answer = "Thank you for getting in touch with our customer service today. Your code is "
    turns = {"system": system, "user": letters(30, number)}
    turns["assistant"] = answer + letters(100, -1 - number)
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def test_templates_are_no_overlap_but_an_answer_copied_under_another_prompt_is():
    train = [chat(n) for n in range(40)]
    assert overlap_of(train, [chat(n) for n in range(40, 50)]) == 0
    assert overlap_of(train, [chat(n, "Be brief.") for n in range(10)]) > 0.5


def test_stock_phrases_that_recur_together_by_chance_are_no_overlap():
    def row(number):
        values = random.Random(number).choices(range(6), k=4)
        fields = (f'"{letters(14, key)}": "{letters(14, 9 + v)}"' for key, v in enumerate(values))
        return {"prompt": letters(20, number), "completion": ", ".join(fields)}

    assert overlap_of([row(n) for n in range(400)], [row(n) for n in range(400, 440)]) < 0.05


def test_a_target_that_was_trained_on_under_another_source_is_overlap():
    train = [{"en": letters(40, n), "de": letters(99, -1 - n)} for n in range(40)]
    val = [{"en": letters(40, 100 + n), "de": letters(99, -36 - n)} for n in range(10)]
    found = overlap_of(train, val, source_lang="en", target_lang="de")
    assert found == pytest.approx(0.5, abs=0.02)


def test_a_short_budget_searches_a_sample_in_little_memory_and_gives_a_lower_bound():
    ids = np.random.default_rng(0).integers(1000, size=20_000_000, dtype=np.uint16)
    sides = Stored("a", ids), Stored("b", ids[:2_000_000])
    tracemalloc.start()
    found = measure_overlap(Corpus("text", Vocabulary(Tokenizer.of_ids(1000)), *sides, ""), 0.5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == (pytest.approx(0.25, abs=0.1), 0.25)
    assert peak < ids.nbytes / 2
    assert overlap_warning({"overlap": 0.3, "overlap_searched": 0.25}).startswith("At least 30%")


def test_overlap_is_named_wherever_the_score_is_shown(cli):
    Path("twice.txt").write_text(lines(100, 0) * 2)
    shown = cli("train", dataset="twice.txt", output_dir="run", max_steps=1, **TINY)
    assert WARNING in shown.out
    assert "It is held out of " in " ".join(shown.out.split())
    scored = cli("eval", "run", json=True)
    assert (scored.json["overlap"] > 0.99, WARNING in scored.err) == (True, True)
    assert WARNING in Path(smallforge.report("run", output="report.html")).read_text()
    assert WARNING in model_card(RunFolder(Path("run")))


def test_an_honest_run_gets_no_warning(trained, cli):
    assert RunFolder(trained).read_record().validation["overlap"] < 0.05
    assert WARNING not in cli("eval", trained).err + model_card(RunFolder(trained))
