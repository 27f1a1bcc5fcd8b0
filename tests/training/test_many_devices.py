"""Real processes over gloo, on loopback."""

import json
import re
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
CASES = {
    "ddp": ("text", {"parallel": "ddp", "optimizer": "muon"} | NGRAMS),
    "fsdp-muon": ("text", {"parallel": "fsdp", "optimizer": "muon", "model": "cozet"} | NGRAMS),
    "fsdp-adamw": ("text", {"parallel": "fsdp", "optimizer": "adamw", "model": "tmt"}),
    "chats": ("chats", {"optimizer": "adamw", "seq_len": 200, "batch_size": 28}),
    "translation": ("sentence_pairs", PAIRS | {"seq_len": 40}),
}
IN_TURN = """
import json, sys
from smallforge.cli.main import main

for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as ended:
        if ended.code:
            raise
"""


def on_two_ranks(*program):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*launcher, "--local-addr", "127.0.0.1", "--nproc-per-node", "2", *program]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def trained_on_two(tmp_path_factory, text, chats, sentence_pairs):
    """The options and the result of each case. Ranks are slow to start, so all cases share them."""
    folder = tmp_path_factory.mktemp("two-ranks")
    datasets = {"text": text, "chats": chats, "sentence_pairs": sentence_pairs}
    options = [
        SHORT | changes | {"dataset": datasets[data], "output_dir": folder / name}
        for name, (data, changes) in CASES.items()
    ]
    commands = [["train", *as_flags(each), "--json"] for each in options]
    (script := folder / "in_turn.py").write_text(IN_TURN)
    process = on_two_ranks(script, json.dumps(commands))
    out, err = process.communicate(timeout=400)
    assert process.returncode == 0, err
    assert "Warning:" not in err
    results = map(json.loads, re.split(r"\n(?={)", out))
    return dict(zip(CASES, zip(options, results, strict=True), strict=True))


def assert_same_run(first, second):
    assert [row["loss"] for row in log_of(second)] == pytest.approx(
        [row["loss"] for row in log_of(first)], abs=1e-4
    )
    for figure in ("val_loss", "val_tokens", "tokens"):
        assert log_of(second)[-1][figure] == pytest.approx(log_of(first)[-1][figure], abs=1e-4)
    assert_same_weights(first, second, 1e-3)


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_match_one_process(trained_on_two, case):
    options, result = trained_on_two[case]
    two = options["output_dir"]
    smallforge.train(**options | {"output_dir": "one", "batch_size": 2 * options["batch_size"]})
    assert result["val_loss"] == pytest.approx(smallforge.load(two).evaluate()["loss"], abs=1e-4)
    assert_same_run("one", two)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_run_moves_from_one_rank_to_two_and_back_after_one_is_killed(text, parallel):
    options = SHORT | {"dataset": text, "max_steps": 30, "grad_accum": 1, "optimizer": "adamw"}
    smallforge.train(output_dir="one", **options)
    train_until_crash(4, output_dir="moved", **options)
    process = on_two_ranks("-m", "smallforge", "resume", "moved", "--parallel", parallel, "--json")
    wait_for(Path("moved/checkpoints/step-00000009").exists, process)
    psutil.Process(process.pid).children()[-1].kill()
    process.communicate(timeout=200)
    assert process.returncode != 0
    assert any(Path("moved").glob("checkpoints/*/shard-1.safetensors")) == (parallel == "fsdp")
    smallforge.resume("moved")
    assert_same_run("one", "moved")
