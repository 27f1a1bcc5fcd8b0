import json
import threading
from pathlib import Path

import optuna
import pytest
import torch
from forked import fork
from helpers import PAIRS, TINY, log_of, pairs, wait_for, write_rows

import smallforge
from smallforge import InputError
from smallforge.config.layering import resolve
from smallforge.experiments.tune.search_space import default_space
from smallforge.experiments.tune.tuning import Tuning
from smallforge.runs.folder import RunFolder

SHORT = TINY | {"max_steps": 16}


def test_a_study_prunes_and_its_config_trains_the_best_again(cli, text):
    outcome = cli("tune", dataset=text, trials=8, output_dir="study", json=True, **SHORT).json
    assert {trial["state"] for trial in outcome["trials"]} == {"complete", "pruned"}
    assert outcome["steps_saved"] == pytest.approx(
        1 - sum(t["steps"] for t in outcome["trials"]) / 128
    )
    again = cli("train", config=outcome["config"], json=True).json
    assert again["val_loss"] == pytest.approx(outcome["best_value"])
    assert "Pruning saved" in smallforge.report("study").read_text()


def test_the_winner_and_the_defaults_are_scored_on_text_that_chose_neither(text):
    Path("val.txt").write_text("the red cat sees" * 4 + "zzzz qqqq xxxx .." * 3 + "z" * 13)
    Path("space.yaml").write_text("optimizer.lr: [1e-4]")
    options = SHORT | {"val_dataset": "val.txt", "tokenizer": "byte", "space": "space.yaml"}
    outcome = smallforge.tune(text, trials=1, output_dir="study", **options)
    found = outcome["confirmation"]
    for name, folder in (("winner", "trial-0"), ("defaults", "defaults")):
        run = smallforge.load(f"study/{folder}")
        ids = torch.tensor([*Path("val.txt").read_bytes(), run.tokenizer.eos_id])
        logits = run.model(ids[:-1].view(8, 16)).logits
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[1:], reduction="none")
        assert found[name] == pytest.approx(losses[64:].mean().item(), rel=1e-4)
        if name == "winner":
            assert outcome["best_value"] == pytest.approx(losses[:64].mean().item(), rel=1e-4)
    assert run.settings.optimizer.lr == 0.015
    assert "did not choose it" in smallforge.report("study").read_text()


def test_a_translators_scores_keep_to_their_half_too(sentence_pairs):
    unreachable = [{"translation": {"en": "red " * n + "cat", "de": "§"}} for n in range(6, 10)]
    write_rows(Path("val.jsonl"), pairs(4, seed=1) + unreachable)
    options = PAIRS | {"val_dataset": "val.jsonl", "max_steps": 12, "batch_size": 16}
    outcome = smallforge.tune(
        sentence_pairs, trials=1, set={"evaluation.metric": "chrf"}, **options
    )
    assert outcome["best_value"] > outcome["confirmation"]["winner"] == 0


def test_a_study_with_one_validation_row_or_of_format_1_scores_all_and_says_so(cli, text, chats):
    write_rows(Path("one.jsonl"), [{"instruction": "red", "output": "cat"}])
    options = TINY | {"max_steps": 1, "seq_len": 200, "trials": 1}
    shown = cli("tune", dataset=chats, val_dataset="one.jsonl", output_dir="short", **options)
    assert (shown.status, "not scored on other text" in shown.out) == (0, True)
    Path("old").mkdir()
    Path("old/study.started").touch()
    study = optuna.create_study(storage="sqlite:///old/study.db", study_name="study")
    study.tell(study.ask(), state=optuna.trial.TrialState.FAIL)
    outcome = smallforge.tune(text, output_dir="old", **options | {"trials": 2})
    assert outcome["confirmation"] is None
    assert RunFolder("old/trial-1").read_settings().evaluation.part == "all"


def test_a_worker_with_nothing_to_do_waits_for_the_last_trial_and_takes_it_over(text):
    settings = resolve(SHORT | {"dataset": str(text), "output_dir": "study"})
    tuning = Tuning(settings, default_space(settings), None, "study", False)
    taken = threading.Event()

    def other_worker():
        with tuning._lock_of(tuning.study.ask(tuning.space).number):
            taken.set()
            threading.Event().wait(0.5)  # the outcome is the same whenever it dies

    threading.Thread(target=other_worker).start()
    taken.wait()
    assert [trial["state"] for trial in tuning.run(1)["trials"]] == ["complete"]


def test_a_trial_that_diverges_or_is_too_large_fails_alone(text):
    Path("space.yaml").write_text("optimizer: {lr: [1e30, 1e-2]}\nmodel.width: [32, 131072]")
    outcome = smallforge.tune(text, trials=10, space="space.yaml", **SHORT)
    good = {"optimizer.lr": 0.01, "model.width": 32}
    assert all(
        (trial["state"] == "fail") == (trial["params"] != good) for trial in outcome["trials"]
    )
    assert outcome["best_params"] == good


def test_a_killed_study_goes_on_and_two_workers_share_one(text):
    options = TINY | {
        "dataset": text,
        "max_steps": 60,
        "save_every": 10,
        "output_dir": "study",
        "json": True,
    }
    process = fork("tune", trials=5, **options)
    wait_for(lambda: any(Path("study/trial-0").glob("checkpoints/step-*")), process)
    process.kill()
    process.communicate()
    first_row = log_of("study/trial-0")[0]
    printed = []
    for worker in [fork("tune", trials=5, **options) for _ in range(2)]:
        assert worker.communicate()[0], worker.communicate()
        printed.append(json.loads(worker.communicate()[0]))
    assert printed[0] == printed[1] == json.loads(Path("study/study.json").read_text())
    trials = json.loads(Path("study/study.json").read_text())["trials"]
    assert (trials[0]["state"], log_of("study/trial-0")[0]) == ("complete", first_row)
    assert len({trial["params"]["optimizer.lr"] for trial in trials}) == len(trials) == 5


def test_a_users_own_study_gets_reports_and_prunes(text):
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.0, n_warmup_steps=2))
    study.optimize(
        lambda t: smallforge.train(text, trial=t, output_dir="trials", **SHORT).val_loss, 2
    )
    assert [(t.state.name, len(t.intermediate_values)) for t in study.trials] == [("PRUNED", 2)] * 2
    assert sorted(path.name for path in Path("trials").iterdir()) == ["trial-0", "trial-1"]


@pytest.mark.parametrize(
    "space", ["optimizer.lr: 3", "optimizer.lr: {low: -1, high: 1}", "optimizer.rate: [1]", ""]
)
def test_a_bad_space_is_refused(text, space):
    Path("space.yaml").write_text(space)
    with pytest.raises(InputError, match=r"space\.yaml"):
        smallforge.tune(text, space="space.yaml")


def test_under_a_time_budget_all_trials_and_the_best_config_share_one_shape(text):
    outcome = smallforge.tune(text, trials=2, tokenizer="char", max_minutes=0.01, device="cpu")
    best = resolve({"config": outcome["config"]}).model.options
    for number in range(2):
        trial = RunFolder(Path(outcome["output_dir"], f"trial-{number}")).read_settings()
        assert all(trial.model.options[key] == best[key] for key in ("layers", "width"))


def test_a_full_disk_costs_no_trial_and_any_path_holds_a_study(cli, text):
    options = TINY | {"dataset": text, "max_steps": 2, "trials": 2, "output_dir": "what? 100%/s"}
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        failed = cli("tune", **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (failed.status, "Make room" in failed.err) == (1, True)
    trials = cli("tune", json=True, **options).json["trials"]
    assert [trial["state"] for trial in trials] == ["complete", "complete"]
    assert Path("what? 100%/s/study.db").exists()
