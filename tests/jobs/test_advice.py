"""Each piece of advice is held to what following it brings."""

import re
from pathlib import Path

import pytest
from helpers import PAIRS, TINY, instructions, prose

import smallforge
from smallforge.config.settings import Settings
from smallforge.jobs.advice import advise
from smallforge.tasks.chat import ChatTask
from smallforge.tasks.text import TextTask


def test_an_undertrained_run_is_told_that_minutes_help_and_they_do(text):
    short = smallforge.train(text, max_steps=20, eval_every=5, output_dir="run", **TINY)
    assert [sentence[:23] for sentence in short.advice] == ["More minutes would help"]
    assert smallforge.resume("run", max_steps=80).best_val_loss < short.best_val_loss - 0.1


def test_a_run_that_memorises_is_told_that_only_data_helps_and_only_data_does():
    for name, lines in {"little": 8, "much": 2000}.items():
        Path(name).write_text(prose(lines))
    Path("val").write_text(prose(30, seed=1))
    options = TINY | {"val_dataset": "val", "max_steps": 120, "eval_every": 20, "batch_size": 8}
    little = smallforge.train("little", output_dir="run", **options)
    assert "More data would help" in little.advice[0]
    assert "pretrained base" in little.advice[1]
    assert smallforge.resume("run", max_steps=240).best_val_loss == little.best_val_loss
    assert smallforge.train("much", **options).best_val_loss < little.best_val_loss - 0.1


def test_copies_in_the_text_for_the_gate_do_not_hide_memorising():
    def row(step, loss, val_loss):
        losses = {"loss": loss, "network_loss": loss + 0.1, "val_loss": val_loss}
        return {"step": step, "tokens": 100 * step, "epoch": step / 70, **losses}

    said = advise([row(140, 3.6, 4.9), row(370, 2.6, 3.9)], "resume", Settings(), TextTask())
    assert "by heart" in said[0] and "pretrained base" in said[1]


def test_the_summary_gives_the_table_apart_and_the_size_on_disk(cli, text):
    options = TINY | {"dataset": text, "max_steps": 1, "output_dir": "run"}
    shown = cli("train", set={"model.ngram_order": 3, "model.ngram_rows": 50}, **options)
    assert "(6,400 of them for n-grams)" in shown.err
    assert re.search(r"The model is in run \(\d\.\d MB\)", shown.out)
    result = cli("resume", "run", json=True).json
    assert result["table_parameters"] == 2 * 50 * 64
    distinct = {f.stat().st_ino: f.stat().st_size for f in Path("run").rglob("*") if f.is_file()}
    assert result["disk_bytes"] == sum(distinct.values())


def test_a_translator_is_called_useless_only_while_it_is(cli, sentence_pairs, translator):
    early = smallforge.train(sentence_pairs, max_steps=1, **PAIRS)
    assert early.val_chrf < 30
    assert all(word in early.advice[0] for word in ("no use", "finetune", "back-translate"))
    trained = cli("resume", translator, json=True).json
    assert trained["val_chrf"] > 90
    assert "no use" not in " ".join(trained["advice"])


def test_a_chat_model_from_a_few_rows_is_pointed_to_a_base_and_its_tuning_is_not():
    fresh = smallforge.train(instructions(), size="tiny", max_steps=2)
    assert "pretrained base would serve far better" in fresh.advice[-1]
    tuned = smallforge.finetune(fresh.run_dir, instructions(seed=1), max_steps=2)
    assert "pretrained" not in " ".join(tuned.advice)


def test_a_run_that_ends_in_its_warm_up_is_told_so_and_a_shorter_one_helps(text):
    options = TINY | {"max_steps": 20, "eval_every": 5}
    slow = smallforge.train(text, set={"optimizer.warmup_steps": 500}, **options)
    assert "after 20 of its 500 warm-up steps" in slow.advice[0]
    assert "optimizer.warmup_steps=2." in slow.advice[0]
    quick = smallforge.train(text, set={"optimizer.warmup_steps": 2}, **options)
    assert quick.val_loss < slow.val_loss - 0.1


@pytest.mark.parametrize(("right", "wants_a_base"), [(0.5, True), (0.95, False), (1.0, False)])
def test_a_model_that_has_learnt_its_task_is_not_sent_to_a_base(right, wants_a_base):
    row = {"step": 100, "tokens": 900, "epoch": 1.0, "val_loss": 0.1, "best": True}
    said = " ".join(advise([row | {"val_exact_match": right}], "resume", Settings(), ChatTask()))
    assert ("pretrained base" in said, "More minutes" in said) == (wants_a_base, right < 1)
