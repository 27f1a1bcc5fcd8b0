"""The precision of products, for layers that make their own casts."""

import torch
from torch import Tensor


def product_dtype(x: Tensor) -> torch.dtype:
    """That of autocast if it is on for the device of `x`, and else that of `x`."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
