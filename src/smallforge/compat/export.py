"""The released steps of an export."""

from pathlib import Path
from typing import Any

from smallforge.data.tokenization.tokenizer import Tokenizer
from smallforge.models.specs import ModelSpec
from smallforge.publishing.export.gguf import fitness
from smallforge.publishing.export.gguf.target import GgufFile
from smallforge.publishing.export.huggingface.folder import write_folder
from smallforge.publishing.export.huggingface.target import TransformersFolder
from smallforge.publishing.export.target import Verified
from smallforge.runs.loading.assembly import Loaded


def write_export(run: Loaded, folder: Path, *, adapter: bool) -> None:
    write_folder(run, folder, "f32", adapter=adapter)


def check_folder(run: Loaded, folder: Path, dtype: str, *, adapter: bool) -> Verified:
    return TransformersFolder(folder, dtype, adapter).verify(run, folder)


def check_gguf(run: Loaded, file: Path, dtype: str, config: Any) -> Verified:
    target = GgufFile(file, dtype, adapter=False)
    target._config = config
    return target.verify(run, file)


def refuse_unfit(spec: ModelSpec, name: str, tokenizer: Tokenizer) -> None:
    fitness.refuse_unfit_model(name, getattr(spec, "description", None), tokenizer)


def modelfile_path(gguf: Path, text: str) -> Path:
    return GgufFile(gguf, "f32", adapter=False)._beside("Modelfile", text)[0]
