"""Reads each data set, and splits it into a training side and a validation side."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from smallforge.config.settings import DataSettings
from smallforge.data.cache.spool import CONVERSATION, FILE, GROUP, Side, Spool
from smallforge.data.cache.validation_size import validation_rows
from smallforge.data.readers.sources import Source
from smallforge.data.stored import VAL_BYTES, VAL_FRACTION
from smallforge.system.console import megabytes
from smallforge.system.errors import InputError

Part = tuple[Spool, Side]
BOTH: tuple[Side, ...] = ("train", "val")
_HELD_OUT_OF = round(VAL_BYTES / VAL_FRACTION)
"""A source that is read only in part holds out of this much of it, whatever that part is."""
_ROWS_COST = 5
"""Rows take longer to read than files do, so this many times less of them is read for it."""


class Member(NamedTuple):
    """A source, and the sides of the corpus that it gives."""

    source: Source
    sides: tuple[Side, ...] = BOTH
    val: Source | None = None
    """Its own validation data. Without any, a source that gives both sides is split."""

    @property
    def name(self) -> str:
        return self.source.name


@dataclass
class Divided:
    main: Spool
    parts: dict[str, Part]
    notes: list[str]
    val_cut_short: bool = False


def divide(
    members: list[Member], data: DataSettings, files: ExitStack, only_validation: bool = False
) -> list[Divided]:
    """No source trains on a row that any of them validates on.

    With `only_validation`, training data is not read where it cannot affect the validation side.
    """
    for_training = any("train" in member.sides for member in members)
    val_bytes = data.max_bytes and VAL_BYTES
    if data.max_bytes and data.reader_version == 1:
        val_bytes = max(data.max_bytes // 2, VAL_BYTES // 2)
    divided = []
    for source, sides, own_val in members:
        validates = for_training and sides == ("val",)
        limit = val_bytes if validates else data.max_bytes
        if only_validation and data.source_lang and (own_val or "val" not in sides):
            limit = 1
        main = Spool(source, data, limit, files)
        val = Spool(own_val, data, val_bytes, files) if own_val else None
        parts: dict[str, Part] = dict.fromkeys(sides, (main, "train"))
        notes, cut_short = _notes(main, validates), validates and main.cut_short
        if val:
            parts["val"] = val, "train"
            notes, cut_short = notes + _notes(val, True), val.cut_short
        elif sides == BOTH:
            parts["val"] = _hold_out(main, source, data, files), "val"
        divided.append(Divided(main, parts, notes, cut_short))
    trained = [each for each in divided if "train" in each.parts]
    held = [each.parts["val"] for each in divided if "val" in each.parts]
    for val, side in held:
        if trained and not val.is_text and all(each.main.is_text for each in trained):
            raise InputError(
                f"{trained[0].main.name} is plain text and {val.name} is not. "
                "Give data of one kind."
            )
        if odd := next((e.main for e in trained if e.main.group_kinds != val.group_kinds), None):
            kind = min(odd.group_kinds ^ val.group_kinds)
            raise InputError(
                f"Of {odd.name} and {val.name}, only one holds {kind}. Give data of one kind."
            )
        # A source's own split goes by one language, which is not enough for the way back.
        others = [e for e in trained if e.parts.get("val") != (val, "val") or data.both_directions]
        digests = val.digests(side) if others else set()
        for each in others:
            each.notes += _leave_out(each.main, digests, val.name)
    return divided


def _hold_out(main: Spool, source: Source, data: DataSettings, files: ExitStack) -> Spool:
    """Returns the spool that has the validation side. That of a source which was cut short is
    read on its own, so that runs with different budgets are scored on the same text."""
    if source.streamed and main.kinds.total() > 1:
        main.hold_out_first(data.val_rows)
        return main
    if data.stratify and set(main.kinds) == {CONVERSATION}:
        main.hold_out_by_label(data.val_fraction)
        return main
    held = main
    if main.cut_short and source.size and data.reader_version > 1:
        fixed = Spool(source, data, _HELD_OUT_OF // (1 if main.kinds[FILE] else _ROWS_COST), files)
        held = (
            fixed
            if (fixed.is_text, fixed.group_kinds) == (main.is_text, main.group_kinds)
            else main
        )
    held.hold_out(data.val_fraction or min(_default_share(held), VAL_BYTES / held.bytes))
    if held is not main:
        main.avoid(held)
    return held


def _default_share(spool: Spool) -> float:
    """Answers are scored by the row, so a small file of them has to give more than text does."""
    if spool.data.reader_version > 2 and spool.kinds.keys() & {CONVERSATION, GROUP}:
        return validation_rows(spool.kinds.total()) / spool.kinds.total()
    return VAL_FRACTION


def _leave_out(main: Spool, digests: set[int], name: str) -> list[str]:
    shared, is_all = main.leave_out(digests)
    if is_all:
        return [f"All of {main.name} is in {name} too: val_loss is no held-out score."]
    if shared and main.data.both_directions:
        return [f"Left out {shared:,} pairs of {main.name} that share a sentence with validation."]
    return [f"Left out {shared:,} rows or files of {main.name} that {name} has too."] * bool(shared)


def _notes(spool: Spool, validates: bool) -> list[str]:
    notes = list(spool.notes)
    if spool.empty:
        what = f"empty rows or files of {spool.name}"
        if not spool.is_text:
            what = f"rows of {spool.name} whose text or answer is empty"
        first = f" (first: {spool.first_empty})" if spool.first_empty else ""
        notes.append(f"Left out {spool.empty:,} {what}{first}.")
    if spool.cut_short:
        more = (
            "`smallforge eval` scores it all." if validates else "For more, raise data.max_bytes."
        )
        notes.append(f"Read only the first {megabytes(spool.bytes)} of {spool.name}. {more}")
    return notes
