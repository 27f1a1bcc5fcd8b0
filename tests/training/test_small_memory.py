"""A device whose memory runs out, imitated by a limit on the rows that a model reads at once."""

import pytest
import torch
from helpers import PAIRS, assert_same_weights, train_until_crash
from stand_in import stand_in

import smallforge
from smallforge import SmallforgeError
from smallforge.models.architectures.gpt import GPT
from smallforge.models.architectures.translator import Translator
from smallforge.runs.loading import bases
from smallforge.system.accelerator import Accelerator

OURS = {"size": "tiny", "tokenizer": "char", "seq_len": 16, "max_steps": 4, "device": "cpu"}
SMOOTH = {"model.dropout": 0, "optimizer.eps": 1e-4}


@pytest.fixture
def limit_rows(monkeypatch):
    def limit(rows, *, from_call=0):
        for model in (GPT, Translator):
            calls = []

            def features(self, ids, *rest, plain=model.features, calls=calls):
                found = plain(self, ids, *rest)
                calls.append(ids)
                if len(ids) > rows and len(calls) > from_call:
                    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")
                return found

            monkeypatch.setattr(model, "features", features)

    return limit


@pytest.mark.parametrize("kind", ["text", "sentence_pairs"])
def test_a_batch_of_our_choosing_is_split_and_the_update_is_the_same(
    kind, request, limit_rows, caplog
):
    rows = 5 if kind == "text" else 40  # A batch of these short sentences has hundreds of rows.
    options = OURS | {"grad_accum": 2, "set": SMOOTH | {"evaluation.batch_size": 3 * rows + 1}}
    options |= PAIRS | {"seq_len": 32} if kind == "sentence_pairs" else {}
    data = request.getfixturevalue(kind)
    whole = smallforge.train(data, output_dir="whole", **options)
    limit_rows(rows, from_call=1)  # so that the first micro-batch has left its gradients
    split = smallforge.train(data, output_dir="split", **options)
    assert "memory" in caplog.text
    assert_same_weights("whole", "split", 2e-4)
    assert (split.tokens, split.val_loss) == (whole.tokens, pytest.approx(whole.val_loss, abs=1e-4))


def test_a_split_run_resumes_exactly(text, limit_rows):
    limit_rows(5)
    options = OURS | {"save_every": 2, "set": {"model.dropout": 0.3, "evaluation.batch_size": 4}}
    smallforge.train(text, output_dir="whole", **options)
    train_until_crash(3, dataset=text, output_dir="broken", **options)
    smallforge.resume("broken")
    assert_same_weights("whole", "broken")


@pytest.mark.parametrize(
    ("given", "rows", "advice"),
    [({"batch_size": 8}, 5, "Lower --batch-size and raise"), ({}, 0, "Lower --seq-len, choose")],
)
def test_advice_comes_when_the_user_chose_or_one_row_is_too_much(
    text, limit_rows, given, rows, advice
):
    limit_rows(rows)
    with pytest.raises(SmallforgeError, match=f"Out of memory at step 1. {advice}"):
        smallforge.train(text, **OURS, **given)


def test_a_gpu_is_not_refused_a_batch_that_can_be_cut(text, monkeypatch):
    options = OURS | {"seq_len": 512, "device": "cuda", "dry_run": True}
    with stand_in():
        needed = smallforge.train(text, **options).estimates.memory_bytes
        monkeypatch.setattr(Accelerator, "free_memory", lambda _: needed // 2)
        assert smallforge.train(text, **options).settings.training.batch_size == 16
        with pytest.raises(SmallforgeError, match="smaller --batch-size"):
            smallforge.train(text, batch_size=16, **options)


def test_running_out_in_loading_a_base_gives_advice(trained, chats, cli, monkeypatch, tmp_path):
    monkeypatch.setattr(bases, "weights_of", lambda _: torch.empty(2**60, dtype=torch.uint8))
    outcome = cli("finetune", trained, dataset=chats, lora=True, output_dir="run")
    assert outcome.status == 1 and "Out of memory in setting up" in outcome.err
    assert "pass --qlora" in outcome.err and not (tmp_path / "run" / "settings.yaml").exists()
