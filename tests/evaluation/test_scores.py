import math
from pathlib import Path

import pytest
import sacrebleu
import torch
import torch.nn.functional as F
from helpers import TINY, pairs, prose, write_rows

import smallforge


@pytest.mark.parametrize("batch_size", [1, 5])
def test_scores_equal_a_plain_calculation(trained, batch_size):
    text, run = prose(8, seed=5), smallforge.load(trained)
    Path("held.txt").write_text(text)
    ids = torch.tensor([*run.tokenizer.encode(text), run.tokenizer.eos_id])
    windows = [window[None] for window in ids[:-1].split(16)]
    logits = torch.cat([run.model(window).logits[0] for window in windows]).detach()
    states = [F.normalize(run.model.features(window).states[0].detach()) for window in windows]
    cosines = torch.cat([(s @ s.T)[~torch.eye(len(s), dtype=torch.bool)] for s in states])
    loss, top = F.cross_entropy(logits, ids[1:]).item(), logits.softmax(1).amax(1)
    assert run.evaluate("held.txt", batch_size=batch_size) == pytest.approx(
        {
            "loss": loss,
            "perplexity": math.exp(loss),
            "bpb": loss * len(text) / (len(text) - 1) / math.log(2),
            "accuracy": (logits.argmax(1) == ids[1:]).float().mean().item(),
            "tokens": len(text),
            "C": (cosines.mean().item() + 1) / 2,
            "H": torch.distributions.Categorical(logits=logits).entropy().mean().item(),
            "R": (top.std(correction=0) / top.mean()).item(),
        },
        rel=1e-4,
    )


def test_validation_loss_has_no_smoothing_or_auxiliary_loss(text):
    result = smallforge.train(
        text, model="tmt", max_steps=5, set={"training.label_smoothing": 0.5}, **TINY
    )
    assert smallforge.load(result.run_dir).evaluate()["loss"] == pytest.approx(result.val_loss)


def test_a_translators_scores_are_sacrebleus(translator):
    rows, run = pairs(40, seed=9), smallforge.load(translator)
    scores = run.evaluate(write_rows(Path("test.jsonl"), rows))
    found = run.translate(row["translation"]["en"] for row in rows)
    references = [[row["translation"]["de"] for row in rows]]
    assert scores["bleu"] == sacrebleu.corpus_bleu(found, references).score > 60
    assert scores["chrf"] == sacrebleu.corpus_chrf(found, references).score
    assert "tok:13a" in scores["bleu_signature"]
