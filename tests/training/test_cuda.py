import pytest
import torch
from helpers import LANGUAGE_MODELS, PAIRS, TINY, log_of, queueing_loop, train_until_crash

import smallforge

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SHORT = TINY | {"max_steps": 20, "save_every": 5}
CUDA = SHORT | {"device": "cuda"}


@pytest.mark.parametrize("extra", [{}, {"fp16": True}, {"compile": True}], ids=str)
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_cuda_learns_what_the_cpu_does(text, name, extra):
    expected = smallforge.train(text, model=name, **SHORT).val_loss
    result = smallforge.train(text, model=name, **CUDA, **extra)
    assert result.val_loss == pytest.approx(expected, abs=0.1)
    assert smallforge.load(result.run_dir).evaluate()["loss"] == pytest.approx(
        result.val_loss, abs=0.05
    )
    assert smallforge.load(result.run_dir, device="cuda").complete("the", temperature=0).token_ids


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_the_host_does_not_wait_within_a_step(name):
    loop = queueing_loop(name, "cuda")
    loop.train_step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, figures, _ = loop.queue_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert figures["grad_norm"] > 0


def test_compiling_changes_no_logged_figure():
    options = CUDA | {"dataset": "synthetic", "tokenizer": None, "log_every": 5}
    plain, compiled = (
        smallforge.train(**options, compile=choice).run_dir for choice in (False, True)
    )
    for name in ("loss", "accuracy", "entropy"):
        expected, found = ([row[name] for row in log_of(run)] for run in (plain, compiled))
        assert found == pytest.approx(expected, abs=0.05)


def test_a_run_resumes_with_its_random_state(text):
    options = CUDA | {"dataset": text, "set": {"model.dropout": 0.3}}
    train_until_crash(12, output_dir="broken", **options)
    assert smallforge.resume("broken").val_loss == pytest.approx(
        smallforge.train(**options).val_loss, abs=2e-3
    )


def test_qlora_and_translation_run(trained, chats, sentence_pairs):
    tuned = smallforge.finetune(
        trained, chats, qlora=True, max_steps=20, eval_every=2, device="cuda"
    )
    assert tuned.val_loss < tuned.history["val_loss"][0]
    run = smallforge.train(sentence_pairs, epochs=12, batch_size=48, device="cuda", **PAIRS).run_dir
    assert smallforge.load(run, device="cuda").translate(["a dog"]) == ["ein Hund"]
