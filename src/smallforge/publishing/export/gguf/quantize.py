"""Makes the 4, 5 and 6-bit files, with llama.cpp's own quantiser."""

from pathlib import Path

import numpy as np
import torch

from smallforge.publishing.export.gguf.calling import context_of
from smallforge.runs.loading.assembly import Loaded
from smallforge.runs.loading.training_data import reload_corpus
from smallforge.system.console import log
from smallforge.system.errors import InputError
from smallforge.system.llama_cpp import find_program, run_program

K_QUANTS = ("q6_k", "q5_k_m", "q4_k_m")
_CALIBRATION_TOKENS, _PIECE = 4096, 256
_BLOCK = 256
"""These types need rows whose length is a multiple of this. Other rows get five bits or more."""
_SENSITIVE = ("--tensor-type", "ffn_down=q6_k", "--tensor-type", "attn_v=q6_k")
"""llama.cpp gives six bits to these matrices in half of the layers. In a model whose width fits no
block, the other half would be its least exact, though they matter most."""


def refuse_without_llama_cpp(dtype: str) -> None:
    for name in ("llama-quantize", "llama-imatrix"):
        try:
            find_program(name, f"--dtype {dtype}")
        except InputError as error:
            raise InputError(f"{error} --dtype q8_0 works without it.") from None


def quantize(
    source: Path, destination: Path, dtype: str, importance: Path | None, width: int
) -> None:
    # The file records the names of the matrix and its text, so no path of the user's is in them.
    guided = ["--imatrix", importance.name] if importance else []
    raised = _SENSITIVE if width % _BLOCK else ()
    arguments = [*guided, *raised, source.name, destination.absolute(), dtype.upper()]
    program = find_program("llama-quantize", f"--dtype {dtype}")
    run_program(program, [*arguments, torch.get_num_threads()], source.parent)


def importance_matrix(run: Loaded, source: Path) -> Path | None:
    """Measure how much each weight matters on the run's training data, in a file beside `source`.

    The quantiser then rounds the weights that matter most with the least error.
    """
    try:
        ids = reload_corpus(run.folder, run.settings.data, run.vocabulary, "").train.ids
    except InputError:
        log.warning(
            "The run's training data has moved or changed, so it is quantised without an "
            "importance matrix, which is less exact."
        )
        return None
    step = max(len(ids) * _PIECE // _CALIBRATION_TOKENS, _PIECE)
    sample = np.concatenate([ids[at : at + _PIECE] for at in range(0, len(ids), step)])
    sample = np.resize(sample, _CALIBRATION_TOKENS)  # A very small data set is repeated.
    text, matrix = source.with_name("calibration.txt"), source.with_name("imatrix.gguf")
    backend = run.vocabulary.tokenizer.backend
    text.write_bytes(backend.decode(sample.tolist(), skip_special_tokens=False).encode())
    length = min(context_of(run), _PIECE)
    log.info("Measuring which weights matter, on %s tokens of training data.", f"{len(sample):,}")
    arguments: list[object] = ["--model", source.name, "--file", text.name, "--output", matrix.name]
    arguments += ["--ctx-size", length, "--batch-size", length]
    arguments += ["--threads", torch.get_num_threads()]
    switches = ["--parse-special", "--no-escape", "--no-ppl"]
    run_program(find_program("llama-imatrix", "Quantising"), arguments + switches, source.parent)
    return matrix
