import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, as_flags, log_of

import smallforge
from smallforge.system.console import printable


def test_train_eval_and_generate_print_one_json_object(cli, text):
    trained = cli("train", dataset=text, max_steps=3, output_dir="run", json=True, **TINY).json
    assert set(trained) >= {
        "run_dir",
        "parameters",
        "trainable_parameters",
        "seq_len",
        "val_bpb",
        "best_val_loss",
        "train_seconds",
        "tokens_per_second",
    }
    assert (trained["steps"], trained["tokens"]) == (3, 192)
    assert cli("eval", "run", json=True).json["loss"] == pytest.approx(trained["val_loss"])
    options = {"prompt": "the ", "max_new_tokens": 30, "seed": 3}
    written = cli("generate", "run", json=True, **options).json
    assert cli("generate", "run", **options).out == f"the {written['text']}\n"
    assert written["finish_reason"] == ("length" if len(written["token_ids"]) == 30 else "stop")


def test_models_lists_true_counts(cli):
    entries = cli("models", vocab_size=100, json=True).json["models"]
    block = 64 + 3 * 64 * 64 + 64 * 64 + 2 * 64 * 256
    assert entries[0]["parameters"] == 2 * 100 * 64 + 2 * block + 64
    assert max(entry["parameters"] for entry in entries) > 6e9


def test_the_originals_flags_work_after_their_recipes(cli):
    options = {
        "size": "tiny",
        "max_tokens": 128,
        "batch_size": 1,
        "chunk_size": 32,
        "eval_every": 2,
    }
    assert cli("train", recipe="cozet", output_dir="cozet", json=True, **options).json["steps"] == 4
    assert set(log_of("cozet")[0]) >= {"step", "tokens", "loss", "C", "H", "R", "lr"}
    Path("bins").mkdir()
    for name in ("train", "val"):
        (np.arange(600) % 7).astype(np.uint16).tofile(f"bins/{name}.bin")
    Path("bins/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 7}))
    assert (
        cli(
            "train", recipe="ripple", config="tiny", iters=2, dataset="bins", output_dir="ripple"
        ).status
        == 0
    )
    assert log_of("ripple")[-1]["train_loss"] > 0
    assert cli("eval", "ripple", dataset="bins", seq_len=4096, json=True).json["tokens"] == 599


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("too short", {}, "Too little text"),
        (None, {"dataset": "python-doc"}, "Did you mean python-docs"),
        (None, {"dataset": "data/missing.txt"}, "no file or folder"),
        (None, {"device": "cuda:99"}, "--device"),
        (None, {"set": {"model.width": 65536, "model.layers": 200}}, "smaller --size"),
        (None, {"tokenizer": "bpe:10"}, "from 260"),
        (None, {"lr": -1}, "optimizer.lr"),
        (None, {"carry_state": True}, "recurrent model"),
        (None, {"model": "translator"}, "--source-lang"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(cli, text, content, options, message):
    Path("a.txt").write_text(text.read_text() if content is None else content)
    outcome = cli("train", output_dir="run", **TINY | {"dataset": "a.txt"} | options)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
    assert not Path("run").exists()


def test_an_occupied_folder_is_left_alone(cli, text, trained):
    assert "smallforge resume" in cli("train", dataset=text, output_dir=trained).err
    Path("mine").mkdir()
    Path("mine/notes").write_text("keep")
    assert cli("train", dataset=text, output_dir="mine").status == 2
    assert [file.name for file in Path("mine").iterdir()] == ["notes"]


def test_a_prompt_with_an_unseen_character_is_refused(cli, trained):
    outcome = cli("generate", trained, prompt="the Ω")
    assert (outcome.status, outcome.out) == (2, "")
    assert "'Ω'" in outcome.err


@pytest.mark.parametrize(
    "arguments", [["--help"], ["--version"], ["train", "--help"], ["train", "--datset", "x"]]
)
def test_help_and_mistyped_flags_do_not_import_torch(arguments):
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "smallforge", *arguments],
        capture_output=True,
        text=True,
    )
    assert ran.returncode == (2 if "x" in arguments else 0)
    assert " typer" in ran.stderr
    assert " torch" not in ran.stderr


def test_chat_and_translate_read_standard_input(translator):
    def piped(text, *arguments):
        command = [sys.executable, "-m", "smallforge", *arguments]
        return subprocess.run(
            command, input=text, capture_output=True, text=True, check=True
        ).stdout

    assert piped("a dog\n\nthe cat", "translate", translator) == "ein Hund\n\nder Katze\n"
    rows = [{"prompt": f"say {n}", "completion": "yes"} for n in range(200)]
    smallforge.train(rows, size="tiny", tokenizer="byte", max_steps=40, output_dir="chat")
    assert piped("say 1\n/reset\nsay 2\n", "chat", "chat", "--temperature", "0") == "yes\nyes\n"


def test_a_terminal_gets_a_bar(text):
    ours, theirs = pytest.importorskip("pty", exc_type=ImportError).openpty()
    flags = as_flags(TINY | {"dataset": text, "max_steps": 40, "output_dir": "[red]run"})
    process = subprocess.Popen(
        [sys.executable, "-m", "smallforge", "train", *flags],
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120"},
    )
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):  # noqa: PT012
        while True:
            shown += os.read(ours, 4096)
    assert process.wait() == 0
    assert all(part in shown.decode() for part in ("━", "tokens/s", "left", "[red]run"))


def test_control_characters_are_spelled_out():
    assert printable("a\x1b[2J\tb\n") == "a\\x1b[2J\tb\n"
