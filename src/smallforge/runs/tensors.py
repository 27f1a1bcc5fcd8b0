"""safetensors files with a checksum and a note, and strict loading of weights."""

import errno
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from smallforge.system import files
from smallforge.system.errors import InputError
from smallforge.system.shards import local, own_rows

Tensors = dict[str, Tensor]
_KEY = "smallforge"


class Damaged(InputError):
    pass


def checksum(tensors: Mapping[str, Tensor], note: Any = None, *, widened: bool = False) -> str:
    """`widened` takes half-precision tensors for the float32 ones that they equal."""
    digest = xxhash.xxh3_64(json.dumps(note).encode())
    for name in sorted(tensors):
        digest.update(f"{name}{tuple(tensors[name].shape)}".encode())
        tensor = tensors[name].detach()
        if widened and tensor.dtype in (torch.bfloat16, torch.float16):
            tensor = tensor.float()
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensors(path: Path, tensors: Mapping[str, Tensor], note: Any = None) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    # One key, because several are written in an order that changes from run to run.
    metadata = {_KEY: json.dumps({"checksum": checksum(plain, note), "note": note})}
    path.touch()
    usual = path.stat().st_mode  # the library lets only the owner read what it writes
    try:
        save_file(plain, path, metadata)
        path.chmod(usual)
    except SafetensorError as error:
        raise OSError(errno.EIO, str(error), str(path)) from None


def read_tensors(path: Path) -> tuple[Tensors, Any]:
    """The tensors and the note. A file from elsewhere has neither note nor checksum."""
    # Windows could neither replace nor remove the file while one of its tensors was mapped.
    backend = "pread" if files.WINDOWS else "mmap"
    try:
        with safe_open(path, "pt", backend=backend) as file:
            header = json.loads((file.metadata() or {}).get(_KEY, "{}"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, ValueError) as error:
        raise Damaged(f"{path} is damaged or missing ({error}).") from None
    if header and header.get("checksum") != checksum(tensors, header.get("note")):
        raise Damaged(f"{path} is damaged: it does not match its checksum.")
    return tensors, header.get("note")


def read_note(path: Path) -> Any:
    """The note alone, unchecked, or None if the file cannot be opened."""
    try:
        with safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {}).get(_KEY, "{}")).get("note")
    except (SafetensorError, OSError, ValueError):
        return None


@contextmanager
def restoring(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Give the tensors their present values again afterwards. The copies wait on the CPU."""
    kept = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
    yield
    with torch.no_grad():
        for tensor, before in kept:
            tensor.copy_(before)


def weights_of(module: nn.Module) -> Tensors:
    """The module's own tensors by name, with tied ones once, under their first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def mismatches(own: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> dict[str, str]:
    """Why each tensor that cannot be loaded cannot be."""
    found = {name: "not in the file" for name in own if name not in stored}
    found |= {name: "not in the model" for name in stored if name not in own}
    return found | {
        name: f"{tuple(stored[name].shape)} in the file, {tuple(own[name].shape)} in the model"
        for name in own
        if name in stored and stored[name].shape != own[name].shape
    }


@torch.no_grad()
def load_into(
    own: Mapping[str, Tensor], stored: Mapping[str, Tensor], origin: object, remedy: str = ""
) -> None:
    if problems := mismatches(own, stored):
        listed = "".join(f"\n  {name}: {why}" for name, why in list(problems.items())[:5])
        more = f"\n  and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise InputError(f"{origin} does not fit the model:{listed}{more}\n{remedy}".rstrip())
    for name, tensor in own.items():
        local(tensor).copy_(own_rows(stored[name], tensor))
