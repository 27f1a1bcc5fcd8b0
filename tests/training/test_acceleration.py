import sys
from types import ModuleType

import pytest
import torch

from smallforge.training.acceleration import missing_for_compiling


@pytest.mark.parametrize(
    ("installed", "capability", "reason"),
    [(False, (9, 0), "not installed"), (True, (6, 0), "too old"), (True, (7, 5), None)],
)
def test_compiling_for_a_gpu_needs_triton_and_a_card_that_it_supports(
    installed, capability, reason, monkeypatch
):
    triton = ModuleType("triton")
    triton.__spec__ = pytest.__spec__
    monkeypatch.setitem(sys.modules, "triton", triton if installed else None)
    monkeypatch.setenv("CXX", sys.executable)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    missing = missing_for_compiling(torch.device("cuda"))
    assert reason in missing if reason else missing is None
    assert missing_for_compiling(torch.device("cpu")) is None
