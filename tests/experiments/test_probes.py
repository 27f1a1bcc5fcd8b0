import shutil
from pathlib import Path

import pytest
import torch
from helpers import prose

import smallforge

COPIER = """
import torch
from torch import nn

class Copier(nn.Module):
    '''Predicts what followed the last three tokens before, up to `reach` tokens back.'''

    def __init__(self, vocab_size, reach):
        super().__init__()
        self.bias, self.reach = nn.Parameter(torch.zeros(vocab_size)), reach

    def forward(self, ids):
        recent = nn.functional.pad(ids, (2, 0), value=-1).unfold(1, 3, 1)
        same = (recent[:, :, None] == recent[:, None]).all(-1).tril(-1).triu(-self.reach)
        following = nn.functional.one_hot(ids.roll(-1, 1), len(self.bias)).to(self.bias.dtype)
        return self.bias + 5 * (same.to(self.bias.dtype) @ following).clamp(max=1)
"""


@pytest.mark.parametrize("form", ["text", "code"])
def test_the_needle_is_found_within_reach_and_not_beyond(text, form):
    Path("copier.py").write_text(COPIER)
    options = {"tokenizer": "byte", "seq_len": 64, "max_steps": 1, "set": {"model.reach": 120}}
    run = smallforge.train(text, model="copier.py:Copier", **options).run_dir
    cells = smallforge.probe("needle", run, form=form, trials=4, trust_code=True)["cells"]
    assert {cell["remembered"] for cell in cells if cell["distance"] < 90} == {True}
    assert {cell["remembered"] for cell in cells if cell["distance"] > 125} == {False}


def test_length_reaches_eight_times_the_training_length(cli, trained):
    shutil.copytree(trained, "run")
    Path("held.txt").write_text(held := prose(20, seed=3)[:128])
    result = cli("probe", "length", "run", dataset="held.txt", plot="length.png", json=True).json
    run = smallforge.load("run")
    ids = torch.tensor([[*run.tokenizer.encode(held), run.tokenizer.eos_id]])
    expected = torch.nn.functional.cross_entropy(run.model(ids[:, :-1]).logits[0, -8:], ids[0, -8:])
    assert result["positions"][-1] == pytest.approx(
        {"from": 120, "to": 128, "loss": expected.item()}, rel=1e-4
    )
    assert Path("length.png").read_bytes().startswith(b"\x89PNG")


def test_attention_learns_recall():
    [found] = smallforge.probe("recall", "gpt", pairs=[4], max_steps=300)["results"]
    assert found["accuracy"] > 0.9 > found["guessing"]
