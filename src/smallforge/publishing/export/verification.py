"""The steps that targets share when they load an export back and compare it with the run."""

import math
import random
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from smallforge.data.tokenization.huggingface import without_advice
from smallforge.data.tokenization.tokenizer import Tokenizer
from smallforge.runs.loading.assembly import Loaded
from smallforge.system.errors import SmallforgeError, first_line
from smallforge.system.files import PARTIAL

SAMPLE = "It's 1905.  She said:\n\tif (x_2 >= 10) {café}\n\nПривет, 世界! नमस्ते"  # noqa: RUF001
_POSITIONS = 64
_DIVERGENCES, _ROUNDED = {"f32": 1e-3, "q5_k_m": 0.5, "q4_k_m": 1.0}, 0.2
"""The largest KL divergence from the run, in nats a token, in these dtypes and in any other."""


def sample_text(tokenizer: Tokenizer) -> str:
    if tokenizer.kind in ("char", "ids"):  # These cannot encode arbitrary text.
        return tokenizer.decode(random.Random(0).choices(range(tokenizer.vocab_size), k=_POSITIONS))
    return SAMPLE


def sample_length(run: Loaded) -> int:
    return min(run.model.window or _POSITIONS, _POSITIONS)


@contextmanager
def loading_back(reader: str, export: Path) -> Iterator[None]:
    """Turn any error of loading `export` into a failed check, and leave no trace of the attempt."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng([]), without_advice():
            yield
    except Exception as error:  # A custom model's code can raise anything.
        raise failure(f"{reader} cannot load it: {first_line(error)}") from error
    finally:
        if export.name.startswith(PARTIAL):  # any other name may be that of the user's own model
            _forget_code(export.name.removeprefix(PARTIAL))


def _forget_code(unique: str) -> None:
    """Remove the copy of a folder's code that `transformers` cached under its temporary name."""
    from transformers.utils import HF_MODULES_CACHE

    for copy in Path(HF_MODULES_CACHE).glob(f"transformers_modules/*{unique}"):
        shutil.rmtree(copy, ignore_errors=True)
    for name in list(sys.modules):
        if name.startswith("transformers_modules.") and unique in name:
            del sys.modules[name]


def compare_logits(
    run: Loaded, ids: Tensor, logits: Tensor, dtype: str, *, may_differ: bool = False
) -> float:
    """The largest difference from the run's logits for `ids`. Raises if they diverge too far."""
    limit = math.inf if may_differ else _DIVERGENCES.get(dtype, _ROUNDED)
    size = run.vocabulary.output.vocab_size
    expected = (
        run.model(*[ids] * len(run.model.huggingface_task.inputs)).logits[0, :, :size].float()
    )
    logits = logits[:, :size].float()
    log_probabilities = expected.log_softmax(-1)
    divergence = F.kl_div(
        logits.log_softmax(-1), log_probabilities, reduction="batchmean", log_target=True
    )
    difference = float((logits - expected).abs().max())
    if not divergence <= limit:
        remedy = "" if dtype == "f32" else f". This model may not bear {dtype}: try --dtype f32"
        raise failure(f"its logits are up to {difference:.3g} from the run's{remedy}")
    return difference


def failure(why: str) -> SmallforgeError:
    return SmallforgeError(f"The export failed its check, and was not kept: {why.rstrip('.')}.")
