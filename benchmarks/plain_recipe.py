"""The yardstick: the settings of nanoGPT's published CPU run, in plain PyTorch.

    python benchmarks/plain_recipe.py TRAIN.txt VAL.txt

Prints one JSON object with the loss in nats a character over the whole validation file.
It uses nothing from smallforge, and evaluates once, so that none of its time is wasted.
"""

import argparse
import json
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS, HEADS, WIDTH, CONTEXT = 4, 4, 128, 64
STEPS, BATCH, WARMUP, PEAK_LR, FINAL_LR = 2000, 12, 100, 1e-3, 1e-4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH, bias=False)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_norm = nn.LayerNorm(WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.mlp_out = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.up(self.mlp_norm(x))))


class PlainGPT(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * LAYERS if "_out" in name else 1))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        return F.linear(self.norm(self.blocks(x)), self.tokens.weight)


def learning_rate(step: int) -> float:
    if step < WARMUP:
        return PEAK_LR * (step + 1) / WARMUP
    cosine = math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))
    return FINAL_LR + (PEAK_LR - FINAL_LR) * (1 + cosine) / 2


def train(model: PlainGPT, ids: Tensor) -> None:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step)
        windows = ids[torch.randint(len(ids) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
        F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def score(model: PlainGPT, ids: Tensor) -> float:
    """Mean loss over every character but the first, in windows that do not overlap."""
    padding = (0, -(len(ids) - 1) % CONTEXT)
    inputs = F.pad(ids[:-1], padding).view(-1, CONTEXT)
    targets = F.pad(ids[1:], padding, value=-100).view(-1, CONTEXT)
    total = sum(
        F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum").item()
        for x, y in zip(inputs.split(64), targets.split(64), strict=True)
    )
    return total / (len(ids) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    texts = [path.read_text(encoding="utf-8") for path in (args.train, args.val)]
    index = {char: i for i, char in enumerate(sorted(set("".join(texts))))}
    train_ids, val_ids = (torch.tensor([index[char] for char in text]) for text in texts)
    torch.manual_seed(args.seed)
    model = PlainGPT(len(index))
    train(model, train_ids)
    print(json.dumps({"loss": score(model, val_ids)}))


if __name__ == "__main__":
    main()
