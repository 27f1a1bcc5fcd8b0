from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TINY, log_of

import smallforge
from smallforge.experiments.statistics import interval, verdicts


def test_the_interval_is_students():
    assert interval([1.0, 2.0, 3.0]) == pytest.approx(
        (2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5), abs=1e-3
    )


@pytest.mark.parametrize(("entrants", "seeds"), [(2, 3), (5, 3), (3, 2)])
def test_false_verdicts_stay_within_five_percent(entrants, seeds):
    contests = np.random.default_rng(0).normal(2, 0.01, (2000, entrants, seeds)).tolist()
    false = [set(verdicts(first, others)) != {"inconclusive"} for first, *others in contests]
    assert 0 < np.mean(false) <= 0.05


def test_clear_differences_get_their_verdict():
    first = [2.00, 2.01, 2.02]
    others = [[x + gap for x in first] for gap in (-0.2, 0.2, 0.005)]
    assert verdicts(first, others) == ["better", "worse", "inconclusive"]


def test_a_comparison_is_fair_and_goes_on_without_repeating(cli, text):
    models = ["gpt", "gpt", "tmt,mesh=false", f"{ROOT}/tests/zoo.py:Net,kind=roll"]
    options = TINY | {"dataset": text, "max_steps": 8, "seeds": 2, "lr_trials": 2, "json": True}
    outcome = cli("compare", *models, **options)
    first, twin, variant, cheat = results = outcome.json["results"]
    assert "in all" in outcome.err
    assert [r["verdict"] for r in (first, twin, cheat)] == ["baseline", "inconclusive", "unsound"]
    assert (twin["mean"], cheat["mean"]) == (first["mean"], None)
    assert variant["parameters"] == pytest.approx(first["parameters"], rel=0.05)
    folder = Path(outcome.json["output_dir"])
    reported, chooser = (
        smallforge.load(next(folder.glob(f"entrant-3/{kind}-*"))).settings
        for kind in ("seed", "lr")
    )
    assert (reported.evaluation.part, chooser.evaluation.part) == ("second_half", "first_half")
    assert reported.model.options["mesh"] is False
    before, lost = (
        log_of(folder / "entrant-1/seed-0"),
        folder / "entrant-3/seed-1/final/model.safetensors",
    )
    lost.unlink()
    assert cli("compare", *models, **options).json["results"] == results
    assert (log_of(folder / "entrant-1/seed-0"), lost.exists()) == (before, True)
    assert "unsound" in smallforge.report(folder).read_text()


def test_under_a_time_budget_the_models_that_are_reported_are_those_that_were_trained(text):
    options = {"tokenizer": "char", "max_minutes": 0.005, "seeds": 1, "lr_trials": 1, "seq_len": 16}
    outcome = smallforge.compare(["gpt", "ripple"], text, batch_size=2, **options)
    for number, result in enumerate(outcome["results"], 1):
        run = smallforge.load(Path(outcome["output_dir"], f"entrant-{number}", "seed-0"))
        assert sum(weight.numel() for weight in run.model.parameters()) == result["parameters"]
        plan = run.settings  # nothing that a user's class would go without
        assert (plan.training.sampled_tokens, plan.model.options["recall"]) == (0, 0)
