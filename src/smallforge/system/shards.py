"""Tensors that FSDP has cut along their first dimension. A plain tensor is its own only shard."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # asking for the class would import half of torch


def local(tensor: Any) -> Tensor:
    """This rank's rows, sharing their memory."""
    found: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return found


def whole(tensor: Any) -> Tensor:
    """All rows. Every rank has to ask at the same time."""
    found: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor
    return found


def own_rows(full: Tensor, like: Any) -> Tensor:
    """The rows of `full` that this rank holds of `like`."""
    if not is_sharded(like):
        return full
    rows, rank = -(-len(full) // like.device_mesh.size()), like.device_mesh.get_local_rank()
    return full[rank * rows : (rank + 1) * rows]
