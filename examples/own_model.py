"""Your own architecture: a plain `nn.Module` that imports nothing from smallforge.

    smallforge train --model examples/own_model.py:Recurrent --set model.width=192 \
        --dataset python-docs --max-minutes 1
"""

from typing import NamedTuple

from torch import Tensor, nn


class Output(NamedTuple):
    """Only `logits` is needed, and a bare tensor would do. The rest is opt-in."""

    logits: Tensor  # (batch, time, vocabulary)
    aux_loss: Tensor  # added to the training loss, and never to the validation loss
    figures: dict[str, Tensor]  # scalars for the log
    state: Tensor  # handed back as `state=` while generating, so the text is read only once


class Recurrent(nn.Module):
    # The constructor gets vocab_size, and each --set model.KEY=VALUE.
    def __init__(self, vocab_size: int, width: int = 128, calm: float = 1e-3) -> None:
        super().__init__()
        self.calm = calm
        self.embedding = nn.Embedding(vocab_size, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.mix = nn.Linear(width, width)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, ids: Tensor, state: Tensor | None = None) -> Output:
        hidden, state = self.gru(self.embedding(ids), state)
        activity = hidden.square().mean()
        logits = self.head(hidden + self.mix(hidden).relu())
        return Output(logits, self.calm * activity, {"activity": activity}, state)
