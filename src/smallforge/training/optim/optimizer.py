"""AdamW, Muon, and the row-wise rule for n-gram embeddings, behind one small optimiser.

It does not derive from `torch.optim.Optimizer`, whose first use imports the compiler and costs
over a second.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.optim.adamw import adamw

from smallforge.config.settings import OptimizerSettings
from smallforge.models.parameter_groups import parameter_groups
from smallforge.runs.tensors import load_into
from smallforge.system.shards import is_sharded, local, own_rows, whole
from smallforge.training.optim.newton_schulz import orthogonalise

Named = dict[str, nn.Parameter]
_MUON_BATCH = 2**25  # weights that are orthogonalised at once
_ADAPTER_LR_FACTOR = 4
"""Muon moves LoRA's narrow matrices best at this multiple of the learning rate that suits AdamW."""


class Optimizer:
    def __init__(
        self, model: nn.Module, settings: OptimizerSettings, vocab_size: int, dtype: torch.dtype
    ) -> None:
        """`dtype` is what Muon's matrix products run in."""
        self.settings, self.dtype = settings, dtype
        self.groups = groups = parameter_groups(model, vocab_size)
        if settings.name == "adamw":
            groups.decayed, groups.matrices = groups.decayed | groups.matrices, {}
        self.parameters = groups.matrices | groups.decayed | groups.undecayed | groups.tables
        self.adapters: Named = {}
        """The matrices of LoRA, if Muon updates them."""
        if settings.adapters == "muon" and not settings.is_custom:
            names = [n for n, w in groups.undecayed.items() if "lora_" in n and w.ndim == 2]
            self.adapters = {name: groups.undecayed.pop(name) for name in names}
        self.state: dict[str, Tensor] = {}
        self._add_moments()
        for name, weight in groups.tables.items():
            self.state[f"square.{name}"] = weight.new_zeros(len(weight))

    def _add_moments(self) -> None:
        groups = self.groups
        for name, weight in (groups.decayed | groups.undecayed).items():
            self.state[f"mean.{name}"] = torch.zeros_like(weight)
            self.state[f"square.{name}"] = torch.zeros_like(weight)
            self.state[f"steps.{name}"] = torch.zeros((), device=weight.device)
        for name, weight in (groups.matrices | self.adapters).items():
            self.state[f"mean.{name}"] = torch.zeros_like(weight)

    def stored(self) -> tuple[dict[str, Tensor], Any]:
        """What a checkpoint keeps: tensors, and a note in JSON that says how they fit together."""
        return self.state, None

    def restore(self, tensors: Mapping[str, Tensor], note: Any) -> None:
        # Format 1 took a translator's matrix for a head if it was as long as the vocabulary, and
        # so may hold AdamW's second moment for it.
        needed = {name: tensors[name] for name in tensors if name in self.state}
        load_into(self.state, needed, "The optimiser's state")

    def zero_grad(self) -> None:
        for weight in self.parameters.values():
            weight.grad = None

    def gradient_norm(self) -> Tensor:
        gradients = self._gradients()
        norm = get_total_norm([grad for grad in gradients if not is_sharded(grad)])
        if shards := [local(grad) for grad in gradients if is_sharded(grad)]:
            squared = get_total_norm(shards).square()
            torch.distributed.all_reduce(squared)
            return (norm.square() + squared).sqrt()
        return norm

    def scale_gradients(self, factor: float | Tensor) -> None:
        if isinstance(factor, Tensor) or factor != 1:
            torch._foreach_mul_(list(map(local, self._gradients())), factor)

    def _gradients(self) -> list[Tensor]:
        """Every gradient as a dense tensor that can be scaled in place."""
        found = []
        for weight in self.parameters.values():
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = weight.grad.coalesce()
                found.append(weight.grad.values())
            elif weight.grad is not None:
                found.append(weight.grad)
        return found

    @torch.no_grad()
    def restart_tables(self) -> None:
        for name, weight in self.groups.tables.items():
            weight.zero_()
            self.state[f"square.{name}"].zero_()

    @torch.no_grad()
    def step(self, factor: float, table_factor: float, skip: Tensor | None = None) -> None:
        """Update at these multiples of the peak learning rates.

        `skip` is a boolean on the device. If true nothing changes, and the host need not know.
        """
        settings, groups = self.settings, self.groups
        if skip is not None:  # AdamW's kernel takes the flag itself
            for _, _, grad in _with_gradients(groups.matrices | self.adapters | groups.tables):
                (grad.values() if grad.is_sparse else local(grad)).masked_fill_(skip, 0)
        self._update(factor, None if skip is None else skip.float())
        for name, weight, grad in _with_gradients(groups.tables):
            self._rows(weight, grad, self.state[f"square.{name}"], settings.ngram_lr * table_factor)

    def _update(self, factor: float, skip: Tensor | None) -> None:
        """Update every weight but the n-gram embeddings."""
        settings, groups, lr = self.settings, self.groups, self.settings.lr * factor
        ratio = settings.embedding_lr_ratio if settings.name == "muon" else 1
        self._adamw(groups.decayed, lr * ratio, settings.weight_decay, skip)
        self._adamw(groups.undecayed, lr, 0.0, skip)
        taken = 1.0 if skip is None else 1 - skip
        self._muon(groups.matrices, lr, settings.weight_decay, taken)
        self._muon(self.adapters, _ADAPTER_LR_FACTOR * lr, 0.0, taken)

    def _adamw(self, group: Named, lr: float, weight_decay: float, skip: Tensor | None) -> None:
        if not (found := list(_with_gradients(group))):
            return
        names, weights, grads = zip(*found, strict=True)
        means, squares, steps = (
            [local(self.state[f"{kind}.{name}"]) for name in names]
            for kind in ("mean", "square", "steps")
        )
        adamw(
            list(map(local, weights)),
            [local(grad).to_dense() for grad in grads],
            means,
            squares,
            [],
            steps,
            fused=True,
            found_inf=skip,
            amsgrad=False,
            beta1=self.settings.betas[0],
            beta2=self.settings.betas[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=self.settings.eps,
            maximize=False,
        )

    def _muon(self, group: Named, lr: float, weight_decay: float, taken: float | Tensor) -> None:
        """`taken` is 1, or 0 for a skipped step, whose gradients are zero."""
        momentum = self.settings.momentum
        fresh, carried = (1 - momentum) * taken, momentum * taken
        decay = 1 - lr * weight_decay * taken
        by_shape = defaultdict(list)
        for name, weight, grad in _with_gradients(group):
            mean = local(self.state[f"mean.{name}"]).lerp_(local(grad), fresh)
            local(grad).lerp_(mean, carried)
            by_shape[weight.shape].append((weight, grad))
        for shape, pairs in by_shape.items():
            # An RMS of 0.2, as AdamW's updates have, so that one learning rate suits both.
            size, count = 0.2 * max(shape) ** 0.5, max(_MUON_BATCH // shape.numel(), 1)
            for batch in (pairs[at : at + count] for at in range(0, len(pairs), count)):
                updates = orthogonalise(torch.stack([whole(grad) for _, grad in batch]), self.dtype)
                for (weight, _), update in zip(batch, updates, strict=True):
                    local(weight).mul_(decay).add_(own_rows(update, weight), alpha=-lr * size)

    def _rows(self, weight: Tensor, grad: Tensor, square: Tensor, lr: float) -> None:
        """RMSprop with one scale a row, which moves only the rows that were looked up."""
        rows = grad.indices()[0] if grad.is_sparse else slice(None)
        values = grad.values() if grad.is_sparse else grad
        if grad.is_sparse:
            power = values.square().mean(dim=1)
        else:  # no temporary of the table's size, here or below
            power = values.norm(dim=1).square() / values.shape[1]
        before = square[rows]
        after = torch.where(before > 0, before.lerp(power, 0.05), power)
        square[rows] = after = torch.where(power > 0, after, before)
        rates = (-lr / (after.sqrt() + 1e-12))[:, None]
        if isinstance(rows, slice):
            weight.addcmul_(values, rates)
        else:
            weight.index_add_(0, rows, values * rates)


def _with_gradients(group: Named) -> Iterator[tuple[str, Tensor, Tensor]]:
    return ((name, w, w.grad) for name, w in group.items() if w.grad is not None)
