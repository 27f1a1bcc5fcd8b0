"""Real processes over gloo, on loopback."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import PAIRS, TINY, as_flags, assert_same_weights, log_of, train_until_crash, wait_for

import smallforge

EXACT = {"model.dropout": 0, "optimizer.eps": 1e-4, "evaluation.batch_size": 7}
NGRAMS = {"set": EXACT | {"model.ngram_order": 3}}
SHORT = TINY | {"max_steps": 6, "log_every": 1, "save_every": 3, "grad_accum": 2, "set": EXACT}


def on_two_ranks(*arguments, **options):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [
        *launcher,
        "--nproc-per-node",
        "2",
        "-m",
        "smallforge",
        *arguments,
        *as_flags(options),
        "--json",
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def result_of(process):
    out, err = process.communicate(timeout=200)
    assert process.returncode == 0, err
    assert "Warning:" not in err
    return json.loads(out)


def assert_same_run(first, second):
    assert [row["loss"] for row in log_of(second)] == pytest.approx(
        [row["loss"] for row in log_of(first)], abs=1e-4
    )
    for figure in ("val_loss", "val_tokens", "tokens"):
        assert log_of(second)[-1][figure] == pytest.approx(log_of(first)[-1][figure], abs=1e-4)
    assert_same_weights(first, second, 1e-3)


@pytest.mark.parametrize(
    ("data", "changes"),
    [
        ("text", {"parallel": "ddp", "optimizer": "muon"} | NGRAMS),
        ("text", {"parallel": "fsdp", "optimizer": "muon", "model": "cozet"} | NGRAMS),
        ("text", {"parallel": "fsdp", "optimizer": "adamw", "model": "tmt"}),
        ("chats", {"optimizer": "adamw", "seq_len": 200, "batch_size": 28}),
        ("sentence_pairs", PAIRS | {"seq_len": 40}),
    ],
)
def test_two_ranks_match_one_process(data, changes, request):
    options = SHORT | changes | {"dataset": request.getfixturevalue(data)}
    process = on_two_ranks("train", output_dir="two", **options)
    smallforge.train(output_dir="one", **options | {"batch_size": 2 * options["batch_size"]})
    assert result_of(process)["val_loss"] == pytest.approx(
        smallforge.load("two").evaluate()["loss"], abs=1e-4
    )
    assert_same_run("one", "two")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_run_moves_from_one_rank_to_two_and_back_after_one_is_killed(text, parallel):
    options = SHORT | {"dataset": text, "max_steps": 30, "grad_accum": 1, "optimizer": "adamw"}
    smallforge.train(output_dir="one", **options)
    train_until_crash(4, output_dir="moved", **options)
    process = on_two_ranks("resume", "moved", parallel=parallel)
    wait_for(Path("moved/checkpoints/step-00000009").exists, process)
    psutil.Process(process.pid).children()[-1].kill()
    process.communicate(timeout=200)
    assert process.returncode != 0
    assert any(Path("moved").glob("checkpoints/*/shard-1.safetensors")) == (parallel == "fsdp")
    smallforge.resume("moved")
    assert_same_run("one", "moved")
