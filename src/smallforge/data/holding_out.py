"""What of each source is trained on, and what is held out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from smallforge.config.settings import DataSettings
from smallforge.data.encoding import Part
from smallforge.data.sources import Source
from smallforge.data.spool import Side, Spool
from smallforge.data.stored import VAL_BYTES, VAL_FRACTION
from smallforge.system.console import megabytes
from smallforge.system.errors import InputError

BOTH: tuple[Side, ...] = ("train", "val")


class Member(NamedTuple):
    """A source, and the sides of the corpus that it gives."""

    source: Source
    sides: tuple[Side, ...] = BOTH
    val: Source | None = None
    """Its own validation data. Without any, a source that gives both sides is split."""


@dataclass
class Divided:
    main: Spool
    parts: dict[str, Part]
    notes: list[str]


def divide(
    members: list[Member], data: DataSettings, spool: Callable[[Source, int | None], Spool]
) -> list[Divided]:
    """No source trains on a row that any of them validates on."""
    for_training = any("train" in member.sides for member in members)
    val_bytes = data.max_bytes and max(data.max_bytes // 2, VAL_BYTES // 2)
    divided = []
    for source, sides, own_val in members:
        main = spool(source, val_bytes if for_training and sides == ("val",) else data.max_bytes)
        val = spool(own_val, val_bytes) if own_val else None
        parts: dict[str, Part] = dict.fromkeys(sides, (main, "train"))
        if val:
            parts["val"] = val, "train"
        elif sides == BOTH:
            _hold_out(main, source, data)
            parts["val"] = main, "val"
        divided.append(Divided(main, parts, [*_notes(main), *(_notes(val) if val else ())]))
    trained = [each for each in divided if "train" in each.parts]
    held = [each.parts["val"] for each in divided if "val" in each.parts]
    for val, side in held:
        if trained and not val.is_text and all(each.main.is_text for each in trained):
            raise InputError(
                f"{trained[0].main.name} is plain text and {val.name} is not. "
                "Give data of one kind."
            )
        if odd := next((e.main for e in trained if e.main.own_kinds != val.own_kinds), None):
            kind = min(odd.own_kinds ^ val.own_kinds)
            raise InputError(
                f"Of {odd.name} and {val.name}, only one holds {kind}. Give data of one kind."
            )
        others = [each for each in trained if each.main is not val]
        digests = val.digests(side) if others else set()
        for each in others:
            each.notes += _leave_out(each.main, digests, val.name)
    return divided


def _hold_out(main: Spool, source: Source, data: DataSettings) -> None:
    if source.streamed and main.kinds.total() > 1:
        main.hold_out_first(data.val_rows)
    else:
        main.hold_out(data.val_fraction or min(VAL_FRACTION, VAL_BYTES / main.bytes))


def _leave_out(main: Spool, digests: set[int], name: str) -> list[str]:
    shared, is_all = main.leave_out(digests)
    if is_all:
        return [f"All of {main.name} is in {name} too: val_loss is no held-out score."]
    return [f"Left out {shared:,} rows or files of {main.name} that {name} has too."] * bool(shared)


def _notes(spool: Spool) -> list[str]:
    notes = list(spool.notes)
    if spool.empty:
        notes.append(f"Left out {spool.empty:,} empty rows or files of {spool.name}.")
    if spool.cut_short:
        notes.append(
            f"Read only the first {megabytes(spool.bytes)} of {spool.name}. "
            "For more, raise data.max_bytes."
        )
    return notes
