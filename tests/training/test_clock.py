"""A run keeps to its minutes, on a simulated clock that only steps and evaluations advance."""

import sys
from pathlib import Path

import pytest
from helpers import TINY, log_of, write_rows

import smallforge
from smallforge.jobs import execution  # noqa: F401  # so that its modules get the simulated clock
from smallforge.planning import planner
from smallforge.planning.facts import Speed
from smallforge.system import clock
from smallforge.tasks.generative import GenerativeTask
from smallforge.training.callbacks import EvaluationCallback
from smallforge.training.loop import Loop

STEP_SECONDS = 10


class Simulated:
    now = evaluation_seconds = 0.0


@pytest.fixture
def simulated(monkeypatch):
    """The plan knows what a step takes, and believes that an evaluation takes next to nothing."""
    time, real = Simulated(), clock.awake
    for name, module in list(sys.modules.items()):
        if name.startswith("smallforge.") and vars(module).get("awake") is real:
            monkeypatch.setattr(module, "awake", lambda: time.now)
    monkeypatch.setattr(planner, "measure_speed", lambda *_: Speed(STEP_SECONDS, 10**6, 1000))

    def charge(cls, method, seconds):
        work = getattr(cls, method)

        def timed(*arguments, **options):
            time.now += seconds()
            return work(*arguments, **options)

        monkeypatch.setattr(cls, method, timed)

    charge(Loop, "queue_step", lambda: STEP_SECONDS)
    charge(EvaluationCallback, "_evaluate", lambda: time.evaluation_seconds)
    return time


@pytest.mark.parametrize(("seconds", "every"), [(1, 20), (25, 20), (25, 18), (25, 26), (60, 11)])
def test_a_run_ends_in_time_though_evaluations_cost_more_than_planned(
    simulated, text, seconds, every
):
    simulated.evaluation_seconds = seconds
    smallforge.train(text, max_minutes=10, eval_every=every, log_every=1, output_dir="run", **TINY)
    assert 600 - 2 * (seconds + STEP_SECONDS) <= simulated.now <= 600
    rates = [row["lr"] for row in log_of("run")]
    assert rates[-1] < 0.4 * max(rates)


def test_fine_tuning_learns_the_cost_from_the_evaluation_of_its_base(simulated, trained, text):
    simulated.evaluation_seconds = 40
    smallforge.finetune(trained, text, lora=True, max_minutes=5, eval_every=0)
    assert 270 <= simulated.now <= 300


def test_added_minutes_are_kept_to_as_well(simulated, text):
    simulated.evaluation_seconds = 25
    cheap = {"evaluation.max_tokens": 64, "model.ngram_order": 0}  # so the estimate is 3 seconds
    smallforge.train(text, max_minutes=3, eval_every=8, set=cheap, output_dir="run", **TINY)
    began = simulated.now
    smallforge.resume("run", max_minutes=5)
    assert 230 <= simulated.now - began <= 300


def test_a_task_answers_only_as_many_rows_at_the_end_as_the_time_allows(
    simulated, text, monkeypatch
):
    def slow_for_any_batch(self, subject, settings, rows, decoding):
        simulated.now += 10 + 0.1 * len(rows)
        return predict(self, subject, settings, rows, decoding)

    predict = GenerativeTask.predict
    monkeypatch.setattr(GenerativeTask, "predict", slow_for_any_batch)
    monkeypatch.setattr(planner, "measure_speed", lambda *_: Speed(STEP_SECONDS, 4000, 1000))
    rows = [{"prompt": f"row {n}", "completion": "ab"[n % 2]} for n in range(400)]
    small = {"size": "tiny", "tokenizer": "byte", "seq_len": 48, "max_steps": 1}
    smallforge.train(text, output_dir="base", **small)
    began, options = simulated.now, {"task": "labels", "set": {"data.val_fraction": 0.5}}
    run = smallforge.finetune(
        "base", write_rows(Path("rows.jsonl"), rows), max_minutes=3, **options
    )
    assert simulated.now - began <= 180
    assert 64 <= run.task_scores["rows"] < 200
