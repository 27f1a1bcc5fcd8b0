"""Your own encoder-decoder: called as `forward(source, target)`, and given `pad_id`.

    smallforge train --model examples/own_translator.py:Attentive \
        --dataset multi30k/train --source-lang en --target-lang de --max-minutes 5
"""

from torch import Tensor, nn


class Attentive(nn.Module):
    def __init__(self, vocab_size: int, pad_id: int, width: int = 128) -> None:
        super().__init__()
        self.pad_id = pad_id
        self.embedding = nn.Embedding(vocab_size, width)
        self.encoder = nn.GRU(width, width, batch_first=True)
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        # Both are padded on the right. `target` opens with the start token, and position i of
        # the result predicts the token after target[i].
        read, _ = self.encoder(self.embedding(source))
        written, _ = self.decoder(self.embedding(target))
        found, _ = self.attention(written, read, read, key_padding_mask=source == self.pad_id)
        return self.head(written + found)
