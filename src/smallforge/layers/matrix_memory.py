"""A matrix that fades by a scalar gate: M = g M + (1 - g) outer(k, v), read as q M.

Both forms take q, k, v (batch, time, width), the gates' logits (batch, time) and the matrix so
far, or None for an empty one. Both return the readings and the new matrix.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_GPU_CHUNK = 512  # a GPU has products to spare, and pays for each pass over the matrix


def recurrent_memory(
    q: Tensor, k: Tensor, v: Tensor, gate_logits: Tensor, memory: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The reference: one token at a time."""
    if memory is None:
        memory = v.new_zeros(len(v), k.shape[-1], v.shape[-1])
    readings = []
    for query, key, value, logit in zip(
        *(x.unbind(1) for x in (q, k, v, gate_logits)), strict=True
    ):
        gate = torch.sigmoid(logit)[:, None, None]
        memory = (gate * memory).addcmul_((1 - gate) * key[:, :, None], value[:, None, :])
        readings.append(query[:, None] @ memory)
    return torch.cat(readings, dim=1), memory


def chunked_memory(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate_logits: Tensor,
    memory: Tensor | None,
    *,
    chunk: int | None = None,
    keep: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """A few matrix products a chunk. Without `keep`, the last matrix is not worked out."""
    chunk = chunk or (128 if q.is_cpu else _GPU_CHUNK)
    written = v * torch.sigmoid(-gate_logits)[..., None].to(v.dtype)
    pieces = [x.split(chunk, dim=1) for x in (q, k, written, F.logsigmoid(gate_logits))]
    readings = []
    for index, (query, key, value, log_gate) in enumerate(zip(*pieces, strict=True), start=1):
        within = _decays(log_gate)
        since_start = log_gate.cumsum(dim=1).exp()[..., None]
        reading = (query @ key.mT * within).to(value.dtype) @ value
        readings.append(reading if memory is None else reading + since_start * (query @ memory))
        if keep or index < len(pieces[0]):
            added = ((key * within[:, -1, :, None]).mT @ value).to(log_gate.dtype)
            memory = added if memory is None else torch.addcmul(added, memory, since_start[:, -1:])
    return torch.cat(readings, dim=1), memory if keep else None


def _decays(log_gate: Tensor) -> Tensor:
    """(batch, i, j): what is left at i of what was written at j.

    Each span is summed by itself. A difference of running sums would lose the small terms once
    one gate had been near 0.
    """
    spans = log_gate[:, :, None].expand(-1, -1, log_gate.shape[1]).tril(-1).cumsum(dim=1)
    return spans.exp().tril()
