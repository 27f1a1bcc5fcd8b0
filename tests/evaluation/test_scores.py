import bz2
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import torch
import torch.nn.functional as F
from helpers import PAIRS, TINY, pairs, prose, write_rows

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
            "bzip2_bpb": 8 * len(bz2.compress(text[1:].encode())) / len(text[1:]),
            "words": len(text.split()),
            "word_perplexity": math.exp(loss * len(text) / len(text.split())),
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


def test_a_bare_eval_refuses_data_that_has_changed(cli, text):
    shutil.copy(text, "data.txt")
    smallforge.train("data.txt", output_dir="run", max_steps=1, **TINY)
    Path("data.txt").write_text(prose(seed=1))
    outcome = cli("eval", "run")
    assert (outcome.status, "data has changed" in outcome.err) == (2, True)
    assert cli("eval", "run", dataset="data.txt").status == 0


@pytest.mark.parametrize("data", ["text", "chats", "sentence_pairs", "synthetic", "tokens"])
@pytest.mark.parametrize("command", ["trained", "translator", "train"])
def test_data_of_the_wrong_kind_gets_a_message(cli, request, data, command):
    fitting = {"trained": "text chats synthetic tokens"}.get(command, "sentence_pairs")
    np.arange(4, 20, dtype=np.uint16).tofile("ids.bin")
    given = {"synthetic": "synthetic", "tokens": "ids.bin"}.get(data) or request.getfixturevalue(
        data
    )
    options = {"dataset": given, "token_dtype": "uint16"}
    if data in fitting.split():
        options |= PAIRS if command == "trained" else {"target_lang": "fr"}
        options = {key: value for key, value in options.items() if key not in ("model", "size")}
    if command == "train":
        outcome = cli("train", **PAIRS | options)
    else:
        outcome = cli("eval", request.getfixturevalue(command), **options)
    assert (outcome.status, "error: " in outcome.err) == (2, True)
