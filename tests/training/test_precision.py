import pytest
import torch
from helpers import TINY, log_of, train_until_crash
from torch import nn

import smallforge
from smallforge import SmallforgeError
from smallforge.runs.checkpoints import load_newest
from smallforge.runs.folder import RunFolder


class Loud(nn.Module):
    """Its activations pass 65,504, the most that float16 holds, and are then normalised."""

    def __init__(self, gain=1e6):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.gain = nn.Embedding(260, 16), gain
        self.mix, self.norm, self.head = nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 260)

    def forward(self, ids):
        return self.head(self.norm(self.mix(self.embedding(ids) * self.gain).float()))


OWN = {"tokenizer": "byte", "batch_size": 2, "seq_len": 16, "device": "cpu", "allow_leak": True}


@pytest.mark.parametrize("steps", [3, 30])
def test_an_overflow_in_the_forward_pass_is_not_blamed_on_the_rate(text, steps):
    with pytest.raises(SmallforgeError, match=r"overflow float16.*precision=fp32") as stopped:
        smallforge.train(text, model=Loud(), fp16=True, max_steps=steps, output_dir="run", **OWN)
    assert "--lr" not in str(stopped.value)
    assert smallforge.resume("run", model=Loud(), set={"training.precision": "fp32"}).val_loss < 6


def test_a_loss_that_is_not_finite_in_float32_either_is(text):
    with pytest.raises(SmallforgeError, match="Try a lower --lr"):
        smallforge.train(text, model=Loud(torch.nan), fp16=True, max_steps=3, **OWN)


@pytest.mark.parametrize(
    ("before", "after", "scale"), [("bf16", "fp16", 2**14), ("fp16", "bf16", 1)]
)
def test_the_loss_scale_suits_the_precision_that_a_run_resumes_in(text, before, after, scale):
    options = TINY | {"max_steps": 4, "save_every": 2, before: True}
    train_until_crash(3, dataset=text, output_dir="run", **options)
    smallforge.resume("run", set={"training.precision": after})
    assert load_newest(RunFolder("run")).state["loop"]["loss_scale"] == scale
    assert not any(row.get("skipped") for row in log_of("run"))
