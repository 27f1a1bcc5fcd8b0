import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from forked import fork
from helpers import (
    LANGUAGE_MODELS,
    PAIRS,
    ROOT,
    TINY,
    assert_same_weights,
    launch,
    log_of,
    needs_posix,
    prose,
    train_until_crash,
    wait_for,
)

import smallforge
from smallforge import InputError
from smallforge.runs.folder import RunFolder

NOISY = {"model.dropout": 0.1, "model.ngram_order": 3, "model.ngram_rows": 64}
SHORT = TINY | {"max_steps": 12, "save_every": 5, "eval_every": 4, "log_every": 3}
LONG = TINY | {"max_steps": 60, "save_every": 1, "eval_every": 7, "log_every": 1, "set": NOISY}
CASES = {
    **{name: ("text", {"model": name, "set": NOISY}) for name in LANGUAGE_MODELS},
    "llama": ("text", {"model": "llama", "set": {"model.dropout": 0.1}}),  # it takes no table
    "carried state": (
        "text",
        {"model": "cozet", "carry_state": True, "grad_accum": 2, "set": NOISY},
    ),
    "loss scaling": ("text", {"fp16": True, "optimizer": "adamw"}),
    "own class": ("text", {"model": f"{ROOT}/examples/own_model.py:Recurrent", "size": None}),
    "conversations": ("chats", {"seq_len": 200, "batch_size": 32}),
    "translation": ("sentence_pairs", PAIRS | {"seq_len": 40}),
}


def untimed(run):
    return [{k: v for k, v in row.items() if "second" not in k} for row in log_of(run)]


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_equals_an_uninterrupted_one(case, request):
    data, changes = CASES[case]
    options = SHORT | changes | {"dataset": request.getfixturevalue(data)}
    whole = smallforge.train(output_dir="whole", **options)
    train_until_crash(9, output_dir="broken", **options)
    Path("broken").rename("moved")
    resumed = smallforge.resume("moved", trust_code=True)
    assert_same_weights("whole", "moved")
    assert untimed("whole") == untimed("moved")
    assert (resumed.history, resumed.best_val_loss) == (whole.history, whole.best_val_loss)


@pytest.fixture(scope="module")
def uninterrupted(shared, text):
    return smallforge.train(text, output_dir=shared / "uninterrupted", **LONG).run_dir


def test_kills_at_the_start_and_in_the_middle_of_saves_lose_nothing(text, uninterrupted):
    run = Path("run")

    def saving_after(step):
        return lambda: any(run.glob("checkpoints/.partial-*")) and len(log_of(run)) > step

    process = launch("train", dataset=text, output_dir=run, **LONG)
    for moment in ((run / "settings.yaml").exists, saving_after(5), saving_after(20)):
        wait_for(moment, process)
        process.kill()
        process.communicate()
        process = fork("resume", run)
    assert process.communicate()
    assert process.returncode == 0
    assert_same_weights(uninterrupted, run)
    assert untimed(uninterrupted) == untimed(run)
    assert not list(run.rglob(".partial-*"))


@needs_posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_saves_and_prints_the_command_that_resumes(text, uninterrupted, name):
    number = getattr(signal, name)
    process = fork("train", dataset=text, output_dir="my run", **LONG | {"save_every": 0})
    wait_for(Path("my run/best").exists, process)
    process.send_signal(number)
    assert "smallforge resume 'my run'" in process.communicate()[1]
    assert process.returncode == 128 + number
    assert len(list(Path("my run/checkpoints").iterdir())) == 1
    smallforge.resume("my run")
    assert_same_weights(uninterrupted, "my run")


@needs_posix
def test_a_closed_pipe_saves_and_stops(text, uninterrupted):
    process = launch("train", dataset=text, output_dir="run", **LONG | {"save_every": 0})
    process.stderr.close()
    assert process.wait() == 141
    smallforge.resume("run")
    assert_same_weights(uninterrupted, "run")


@needs_posix
def test_time_spent_suspended_is_not_counted():
    script = (
        "import os, signal, time; from smallforge.system.clock import awake\n"
        "start = awake(); time.sleep(1.2); slept = awake() - start\n"
        "os.kill(os.getpid(), signal.SIGSTOP); print(slept, awake() - start - slept)"
    )
    process = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE)
    os.waitpid(process.pid, os.WUNTRACED)
    time.sleep(1.5)
    process.send_signal(signal.SIGCONT)
    slept, stopped = map(float, process.communicate()[0].split())
    assert slept >= 1.2 and abs(stopped) < 0.5


@pytest.fixture
def broken(text):
    smallforge.train(text, output_dir="whole", **SHORT)
    shutil.copy(text, "data.txt")
    train_until_crash(11, dataset="data.txt", output_dir="broken", **SHORT)
    return Path("broken")


@pytest.mark.parametrize("damage", [lambda raw: raw[:-9], lambda raw: raw[:-9] + b"x" * 9])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(broken, damage, capsys):
    file = broken / "checkpoints/step-00000010/model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    smallforge.resume(broken)
    assert "Going on from step-00000005" in capsys.readouterr().err
    assert_same_weights("whole", broken)


def test_with_every_checkpoint_damaged_nothing_is_touched(broken):
    for file in broken.glob("checkpoints/*/training.safetensors"):
        file.write_bytes(b"")
    before = {file: file.read_bytes() for file in broken.rglob("*.*")}
    with pytest.raises(InputError, match="No earlier checkpoint is whole"):
        smallforge.resume(broken)
    assert {file: file.read_bytes() for file in broken.rglob("*.*")} == before


def test_changed_data_is_named_and_moved_data_is_accepted(broken):
    shutil.move("data.txt", "moved.txt")
    with pytest.raises(InputError, match="--dataset"):
        smallforge.resume(broken)
    Path("data.txt").write_text(prose(seed=1))
    with pytest.raises(InputError, match=r"data has changed.*data\.txt"):
        smallforge.resume(broken)
    smallforge.resume(broken, dataset="moved.txt")
    assert_same_weights("whole", broken)


def test_a_changed_setting_is_named(broken):
    file = broken / "settings.yaml"
    file.write_text(file.read_text().replace("batch_size: 4", "batch_size: 5"))
    with pytest.raises(InputError, match=r"training\.batch_size was 4 and is now 5"):
        smallforge.resume(broken)


def test_a_finished_run_stays_as_it_is_unless_it_is_lengthened(trained):
    shutil.copytree(trained, "run")
    assert smallforge.resume("run").steps == 60
    assert_same_weights(trained, "run")
    assert smallforge.resume("run", max_steps=63).steps == 63


def test_two_processes_never_share_a_folder(broken):
    with RunFolder(broken).locked():
        process = fork("resume", broken)
        assert "Another process" in process.communicate()[1]
    assert process.returncode == 2


def test_a_full_disk_gives_a_message_and_loses_nothing(broken):
    resource = pytest.importorskip("resource")

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    command = [sys.executable, "-m", "smallforge", "resume", broken]
    failed = subprocess.run(command, preexec_fn=limit_files, capture_output=True, text=True)
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False)
    assert "Make room, then run: smallforge resume" in failed.stderr
    smallforge.resume(broken)
    assert_same_weights("whole", broken)


def test_a_later_format_and_a_link_out_of_the_run_are_refused(broken, text):
    (broken / "training_log.jsonl").unlink()
    (broken / "training_log.jsonl").symlink_to(text)
    with pytest.raises(InputError, match="outside its run"):
        smallforge.resume(broken)
    Path("whole/run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        smallforge.load("whole")
