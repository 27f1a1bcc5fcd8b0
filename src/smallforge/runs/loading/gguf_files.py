"""What a GGUF file remembers of its run, and how such a file is opened as a model."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from smallforge.config.request import validate
from smallforge.config.settings import Settings
from smallforge.data.tokenization.tokenizer import Tokenizer
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.models.served import ServedModel
from smallforge.runs.call_settings import CallSettings
from smallforge.system.errors import InputError, first_line
from smallforge.system.llama_cpp import find_program

CALL, _SETTINGS, _TOKENIZER = "smallforge.call", "smallforge.settings", "smallforge.tokenizer"
_KEPT_SETTINGS = (
    "training.task",
    "data.text_column",
    "data.prompt_column",
    "data.prompt_template",
    "data.response_column",
    "data.markers",
)
"""These say how rows are read. None of them names a file."""


class GgufModel(NamedTuple):
    settings: Settings
    vocabulary: Vocabulary
    model: ServedModel
    call: CallSettings


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def run_metadata(settings: Settings, tokenizer: Tokenizer, call: CallSettings) -> dict[str, str]:
    """JSON by key. The tokens and merges are left out, since llama.cpp's own keys hold them."""
    backend = json.loads(tokenizer.backend.to_str())
    size = max(backend["model"].pop("vocab").values()) + 1
    merges = len(backend["model"].pop("merges"))
    values = {
        CALL: call.as_dict(),
        _SETTINGS: {k: v for k, v in settings.flat().items() if k in _KEPT_SETTINGS and v},
        _TOKENIZER: {"backend": backend, "config": tokenizer.config, "sizes": [size, merges]},
    }
    return {key: json.dumps(value) for key, value in values.items()}


def _read(path: Path) -> Any:
    from gguf import GGUFReader

    class Reader(GGUFReader):
        """It slices the file several times for each token, and slicing a `memmap` is slow."""

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, np.asarray(value) if isinstance(value, np.memmap) else value)

    return Reader(path)


def open_gguf(path: Path) -> GgufModel:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    find_program("llama-server", "Running a GGUF file")
    try:
        reader = _read(path)
        found = _model_in(reader, path) if CALL in reader.fields else None
    except Exception as error:  # Neither gguf nor tokenizers raises anything narrower.
        raise InputError(
            f"{path} is damaged, or is no GGUF file: {first_line(error)}. Export its run again."
        ) from None
    if found is None:
        raise InputError(
            f"{path} does not say how its model is to be called. Only a GGUF file that this "
            "version of smallforge exported can be opened. Export its run again."
        )
    return found


def _model_in(reader: Any, path: Path) -> GgufModel:
    def value(key: str) -> Any:
        return reader.fields[key].contents()

    stored = json.loads(value(_TOKENIZER))
    size, merges = stored["sizes"]
    tokens = value("tokenizer.ggml.tokens")[:size]
    stored["backend"]["model"] |= {
        "vocab": {token: index for index, token in enumerate(tokens)},
        "merges": [pair.split(" ", 1) for pair in value("tokenizer.ggml.merges")[:merges]],
    }
    backend = tokenizers.Tokenizer.from_str(json.dumps(stored["backend"]))
    tokenizer = Tokenizer.configured(backend, stored["config"], str(path))
    context = value(f"{value('general.architecture')}.context_length")
    kept = {k: v for k, v in json.loads(value(_SETTINGS)).items() if k in _KEPT_SETTINGS}
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    output = tensors.get("output.weight") or tensors["token_embd.weight"]
    return GgufModel(
        validate(kept | {"training.seq_len": context}),
        Vocabulary(tokenizer),
        ServedModel(path, context, output),
        CallSettings.model_validate_json(value(CALL)),
    )
