import json
from pathlib import Path

import pytest
from forked import fork
from helpers import TINY, assert_same_weights, launch, train_until_crash, write_rows
from loopback_hub import TOKEN

import smallforge
from smallforge.config.settings import DataSettings
from smallforge.data.readers import hub_datasets as streams
from smallforge.planning.rules.corpus import load_corpus

SHORT = TINY | {"max_steps": 12, "eval_every": 4, "save_every": 4}


def finished(process, status=0):
    out, err = process.communicate()
    assert process.returncode == status, err
    assert TOKEN not in out + err
    return out, err


def test_training_uploads_to_a_private_repository_with_a_true_card(hub, text):
    out, _ = finished(
        launch(
            "train", dataset=text, push=True, hf_repo="me/run", output_dir="run", json=True, **SHORT
        )
    )
    assert hub.commits >= 2
    assert hub.tokens == {f"Bearer {TOKEN}"}
    assert all(asked.get("private") or asked["visibility"] == "private" for asked in hub.created)
    for name in ("final/model.safetensors", "tokenizer.json", "training_log.jsonl"):
        assert hub.files[name] == Path("run", name).read_bytes()
    assert f"{json.loads(out)['best_val_loss']:.4f}" in hub.files["README.md"].decode()
    assert not any(TOKEN.encode() in raw for raw in hub.files.values())


def test_the_users_own_interrupted_run_goes_on_pushing(hub, text):
    train_until_crash(9, dataset=text, push=True, hf_repo="me/run", output_dir="run", **SHORT)
    finished(fork("resume", "run"))
    assert hub.files["final/model.safetensors"] == Path("run/final/model.safetensors").read_bytes()


def test_a_pushed_run_goes_on_elsewhere(hub, text):
    smallforge.train(text, output_dir="whole", **SHORT)
    train_until_crash(9, dataset=text, output_dir="borrowed", **SHORT)
    finished(fork("push", "borrowed", hf_repo="me/run"))
    finished(fork("resume", "me/run", output_dir="elsewhere"))
    assert_same_weights("whole", "elsewhere")
    for base in ("me/run", "me/run/best/model.safetensors"):
        finished(fork("finetune", base, dataset=text, max_steps=1, size="tiny", tokenizer="char"))


@pytest.mark.parametrize("fault", [401, 429, 500, "drop"])
def test_a_failing_upload_warns_and_training_goes_on(hub, text, fault):
    hub.fault = fault
    _, err = finished(
        fork("train", dataset=text, push=True, hf_repo="me/run", output_dir="run", **SHORT)
    )
    assert "warning: The upload to me/run failed" in err
    assert Path("run/final/model.safetensors").exists()


def test_a_missing_token_or_name_is_reported_before_training(hub, text, monkeypatch):
    assert "--hf-repo" in finished(fork("train", dataset=text, push=True), 2)[1]
    monkeypatch.delenv("HF_TOKEN")
    assert "HF_TOKEN" in finished(fork("train", dataset=text, push=True, hf_repo="me/run"), 2)[1]
    assert not hub.created


@pytest.fixture
def streamed(monkeypatch):
    """`datasets` streams a local folder just as it does a repository."""
    Path("served").mkdir()
    monkeypatch.setitem(streams.SHORT_NAMES, "tinystories", ("served", None))
    return Path("served")


def test_a_stream_holds_out_its_first_rows_and_stops_when_it_has_enough(streamed):
    write_rows(streamed / "train.jsonl", [{"text": f"row {n % 900}"} for n in range(5000)])
    data = DataSettings(dataset="someone/rows", tokenizer="byte", val_rows=3, max_bytes=8000)
    stream = streams.Stream("served", None, "train")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "locate", lambda *_, **__: stream)
        corpus = load_corpus(data)
    train, val = (
        corpus.vocabulary.tokenizer.backend.decode(side.ids.tolist(), False).split("</s>")
        for side in (corpus.train, corpus.val)
    )
    assert set(val) == {"row 0", "row 1", "row 2", ""}
    assert set(train) & set(val) == {""}
    assert 1000 < len(train) < 1300


def test_a_short_name_brings_its_validation_split(streamed):
    write_rows(streamed / "train.jsonl", [{"text": "one"}])
    write_rows(streamed / "validation.jsonl", [{"text": "two"}])
    corpus = load_corpus(DataSettings(dataset="tinystories", tokenizer="byte"))
    assert corpus.vocabulary.tokenizer.decode(corpus.val.ids) == "two"


def test_a_stream_that_breaks_is_reported_and_nothing_is_kept_of_it(streamed):
    write_rows(streamed / "train-0.jsonl", [{"text": "one"}])
    (streamed / "train-1.jsonl").write_text('{"text": "tw')
    with pytest.raises(smallforge.SmallforgeError, match="broke after row 1"):
        smallforge.train("tinystories", output_dir="run", max_steps=7)
    assert not Path("run").exists()


def test_a_name_on_the_hub_takes_a_subset_and_a_split():
    assert streams.locate("owner/set:small:test", DataSettings(), validation=False)[:3] == (
        "owner/set",
        "small",
        "test",
    )
