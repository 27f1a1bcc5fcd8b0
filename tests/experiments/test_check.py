from pathlib import Path

import pytest
import zoo
from helpers import ROOT, TINY

import smallforge
from smallforge.config.layering import resolve
from smallforge.experiments.checks import causality
from smallforge.experiments.subject import open_subject
from smallforge.models.registry import ARCHITECTURES

NET = f"{ROOT}/tests/zoo.py:Net"


def failures(checks):
    return {name: found["detail"] for name, found in checks.items() if found["status"] == "fail"}


@pytest.mark.parametrize("kind", zoo.LEAKING)
def test_every_leak_is_caught_and_placed(kind):
    finding = causality(open_subject(resolve({"model": NET, "set": {"model.kind": kind}})))
    assert finding.status == "fail"
    assert "the module mixer" in finding.detail


@pytest.mark.parametrize("kind", zoo.SOUND)
def test_no_sound_model_is_accused(kind):
    checks = smallforge.check(NET, set={"model.kind": kind})
    assert failures(checks) == {}
    assert (checks["causality"]["status"], checks["decoding"]["status"]) == ("pass", "skip")


@pytest.mark.parametrize("name", zoo.FLAWED)
def test_each_flaw_fails_its_check(name):
    assert name in failures(smallforge.check(NET, set={"model.kind": name}))


def test_a_wrong_decoding_state_is_caught(cli):
    outcome = cli("check", f"{ROOT}/tests/zoo.py:Forgetful")
    assert outcome.status == 1
    assert "fail  decoding" in outcome.out


@pytest.mark.parametrize("name", [*ARCHITECTURES, f"{ROOT}/examples/own_model.py:Recurrent"])
def test_our_own_models_pass_everything(cli, name):
    checks = cli("check", name, json=True, **({} if ":" in name else {"size": "tiny"})).json[
        "checks"
    ]
    assert [found["status"] for found in checks.values()] == ["pass"] * 7


def test_a_run_is_checked_with_its_weights(trained):
    assert failures(smallforge.check(trained)) == {}


def test_train_refuses_a_leak_unless_told_to_go_on(cli, text):
    options = {k: v for k, v in TINY.items() if k != "size"}
    options |= {"model": NET, "set": {"model.kind": "off by one"}, "dataset": text, "max_steps": 2}
    refused = cli("train", output_dir="run", **options)
    assert (refused.status, Path("run").exists()) == (1, False)
    assert "--allow-leak" in refused.err
    assert cli("train", allow_leak=True, **options).status == 0
