"""Which route a layer takes on this machine. The layers themselves know nothing of hardware."""

import torch
from torch import nn

from smallforge.layers.embedding import InputLayer, NgramEmbedding
from smallforge.layers.feedforward import Projection
from smallforge.models.architectures.ensemble import Ensemble
from smallforge.models.architectures.gpt import GPT
from smallforge.models.architectures.translator import Translator
from smallforge.system.accelerator import mkl_is_narrow


def choose_kernels(model: nn.Module, device: torch.device) -> None:
    on_cpu = device.type == "cpu"
    for module in model.modules():
        if isinstance(module, NgramEmbedding):
            module.sparse = on_cpu  # a dense gradient costs a CPU more than the rest of the step
        elif isinstance(module, InputLayer):
            # A residual stream in bfloat16 saves a cast before and after each product. The
            # layers of a subclass may count on float32.
            module.casts = on_cpu and type(model) in (GPT, Translator, Ensemble)
        elif isinstance(module, Projection):
            module.convolves = on_cpu and mkl_is_narrow()
