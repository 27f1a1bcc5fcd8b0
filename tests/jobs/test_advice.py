"""Each piece of advice is held to what following it brings."""

from pathlib import Path

from helpers import TINY, prose

import smallforge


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


def test_the_summary_gives_the_table_apart_and_the_size_on_disk(cli, text):
    options = TINY | {"dataset": text, "max_steps": 1, "output_dir": "run"}
    shown = cli("train", set={"model.ngram_order": 3, "model.ngram_rows": 50}, **options).out
    assert "6,400 in the n-gram table" in shown
    result = cli("resume", "run", json=True).json
    assert result["table_parameters"] == 2 * 50 * 64
    assert result["disk_bytes"] == sum(
        f.stat().st_size for f in Path("run").rglob("*") if f.is_file()
    )
