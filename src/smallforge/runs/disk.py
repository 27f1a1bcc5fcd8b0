"""What each part of a run folder costs on disk, and the removal of parts that it can do without."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from smallforge.config.layering import LIMITS
from smallforge.runs.checkpoints import list_checkpoints, read_checkpoint, training_state
from smallforge.runs.duplicates import duplicates, link_duplicates
from smallforge.runs.folder import RunFolder, reserved_names
from smallforge.runs.tensors import read_note, read_tensors
from smallforge.system.console import megabytes
from smallforge.system.errors import InputError
from smallforge.system.files import quoted, read_json, remove, write_json

PURPOSES = {
    "best": "using and exporting the model",
    "base": "the frozen weights that the run was trained on top of",
    "final": "opening the last weights, as RUN/final",
    "checkpoint": "training further with `resume`",
    "epochs": "opening the weights of each epoch, as RUN/epoch-N",
    "spare": "opening an older checkpoint, or falling back on a copy if a file is damaged",
    "records": "the settings, tokenizer and log",
    "other": "reports, scores, trackers and your own files, which are never removed",
}
"""The parts of a run folder. A file with several names counts towards the first that has it."""
DROPPABLE = ("spare", "checkpoint", "final", "epochs")
_WORTH_SAYING = 100e6


@dataclass
class DiskUsage:
    """What a run folder takes on disk, after anything that was dropped."""

    run_dir: str
    """This is the run folder."""
    disk_bytes: int
    """The whole folder takes this many bytes."""
    parts: dict[str, int]
    """The bytes of each part that the run has."""
    freed_bytes: int
    """Dropping parts freed this many bytes."""
    no_longer_possible: list[str]
    """What the parts that were dropped just now were needed for."""


def usage(folder: RunFolder, drop: Collection[str] = ()) -> DiskUsage:
    """Measure the folder, after removing the parts in `drop`."""
    for name in drop:
        if name not in DROPPABLE:
            raise InputError(f"--drop takes {', '.join(DROPPABLE)}, and not {name}.")
    folder.read_record()
    before, lost = folder.size(), _drop(folder, drop) if drop else []
    parts = part_sizes(folder)
    total = sum(parts.values())
    return DiskUsage(str(folder.path), total, parts, max(before - total, 0) if drop else 0, lost)


def part_sizes(folder: RunFolder) -> dict[str, int]:
    copies = {copy for _, copy in duplicates(folder)}
    sizes, seen = dict.fromkeys(PURPOSES, 0), set()
    for part, files in _files_by_part(folder).items():
        for file in files:
            with suppress(FileNotFoundError):  # A run that is training replaces its files.
                status = file.lstat()
                if (identity := status.st_ino or file) not in seen:
                    seen.add(identity)
                    sizes["spare" if file in copies else part] += status.st_size
    return {part: size for part, size in sizes.items() if size}


def advise_on_size(folder: RunFolder) -> list[str]:
    """A sentence for the summary, if much of the folder is not needed to use the model."""
    if folder.size() < _WORTH_SAYING:
        return []
    parts = part_sizes(folder)
    if (optional := sum(parts.get(part, 0) for part in DROPPABLE)) < _WORTH_SAYING:
        return []
    return [
        f"The folder also holds {megabytes(optional)} that using the model does not need. "
        "To see what that is for, or to remove it: "
        f"smallforge disk {quoted(folder.path)}"
    ]


def trim_finished(folder: RunFolder, *, keep_older: bool) -> None:
    """Keep what using and extending the run need. The caller holds the folder's lock."""
    if not keep_older:
        _remove(folder, (f for old in list_checkpoints(folder)[:-1] for f in old.iterdir()))
    link_duplicates(folder)


def refuse_without_checkpoint(folder: RunFolder) -> None:
    """Resuming such a run would start again from its first step."""
    if folder.read_record().checkpoint_dropped:
        raise InputError(
            f"{folder.path} has finished, and its checkpoint was dropped, so it cannot be resumed. "
            f"Train on from its weights: smallforge finetune {quoted(folder.path)} --dataset ..."
        )


def _files_by_part(folder: RunFolder) -> dict[str, list[Path]]:
    newest = list_checkpoints(folder)[-1:]
    found: dict[str, list[Path]] = {part: [] for part in PURPOSES}
    for file in folder.files():
        top = file.relative_to(folder.path).parts[0]
        if not folder.owns(file):
            part = "other"
        elif top == "checkpoints":
            part = "checkpoint" if file.parent in newest else "spare"
        elif re.fullmatch(r"epoch-\d+", top):
            part = "epochs"
        else:
            part = top if top in ("best", "base", "final") else "records"
        found[part].append(file)
    return found


def _drop(folder: RunFolder, parts: Collection[str]) -> list[str]:
    """Check everything first, so that a refusal removes nothing."""
    asked = {*parts, *["spare"] * ("checkpoint" in parts)}
    with folder.locked(otherwise="and then drop its parts"):
        _refuse_unsafe(folder, asked)
        had, files = part_sizes(folder), _files_by_part(folder)
        if "checkpoint" in asked:
            # The record is edited as it stands, so that a run of an earlier format stays one.
            record = read_json(folder.record_file)
            write_json(folder.record_file, record | {"checkpoint_dropped": True})
        for part in DROPPABLE:
            _remove(folder, files[part] if part in asked else ())
        if "spare" in asked:
            link_duplicates(folder)
    return [PURPOSES[p] for p in DROPPABLE if p in asked and (files[p] or p in had)]


def _refuse_unsafe(folder: RunFolder, asked: set[str]) -> None:
    if asked & {"checkpoint", "final"} and not _has_finished(folder):
        raise InputError(
            f"{folder.path} has not finished, and still needs these parts. "
            f"Finish it first: {folder.resume_command}"
        )
    if "final" in asked and any(map(reserved_names, folder.path.resolve().parents[:3])):
        raise InputError(
            f"{folder.path} is part of a comparison or a study, which knows a finished run by its "
            "final weights. Leave out --drop final."
        )
    files = _files_by_part(folder)
    going = [file.resolve() for part in asked for file in files[part]]
    for link in filter(Path.is_symlink, folder.path.rglob("*")):
        if any(file.is_relative_to(link.resolve()) for file in going):
            raise InputError(f"{link} links to what would be dropped. Replace it by a copy.")
    # Whatever stays has to be whole, since the files that could stand in for it are about to go.
    if folder.best.is_file() or asked & {"checkpoint", "final"}:
        read_tensors(folder.best)
    if "checkpoint" not in asked:
        for newest in list_checkpoints(folder)[-1:]:
            read_checkpoint(newest)


def _has_finished(folder: RunFolder) -> bool:
    if folder.read_record().checkpoint_dropped:
        return True
    if not (checkpoints := list_checkpoints(folder)):
        return folder.final.is_file()
    if not (state := training_state(checkpoints[-1])):
        return False
    now, loop = folder.read_settings().flat(), state["loop"]
    is_extended = any(state["settings"].get(key) != now[key] for key in LIMITS)
    has_ended = state.get("progress", 0) >= 1 or loop.get("stopped_early")
    was_closed = (read_note(folder.final) or {}).get("step") == loop["step"]
    return bool(has_ended or was_closed) and not is_extended


def _remove(folder: RunFolder, files: Iterable[Path]) -> None:
    """Remove those that the run wrote, and the folders that this leaves empty."""
    for file in list(filter(folder.owns, files)):
        remove(file)
        for parent in file.relative_to(folder.path).parents[:-1]:
            with suppress(OSError):
                (folder.path / parent).rmdir()
