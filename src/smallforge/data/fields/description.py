"""Says in words what was learnt about the fields."""

from collections import Counter
from collections.abc import Sequence

from smallforge.data.fields.layout import Field, Layout

_MOST_NAMED = 8


def describe(layout: Layout) -> list[str]:
    """A sentence for each kind of field that the answers have."""
    kinds = {
        "choice": "Fields that take one of a few values",
        "span": "Fields that are pieces of the input",
        "other": "Fields that are neither a few values nor pieces of the input",
    }
    lines = []
    for kind, title in kinds.items():
        if names := [_named(field) for field in layout.fields if field.kind == kind]:
            lines.append(f"{title} ({len(names)}): {listed(names)}.")
    if layout.selector is not None:
        name = layout.fields[layout.choices[layout.selector].field].name
        lines.append(f"The value of {name} decides which pieces an answer can have.")
    return lines


def describe_misfits(by_field: Counter[str], count: int, rows: int) -> str:
    names = [f"{name} ({times:,})" for name, times in by_field.most_common()]
    return (
        f"An encoder cannot give exactly the answers of {count:,} of the {rows:,} training rows. "
        "It still learns the rest of those rows. The fields that it cannot give, each with its "
        f"number of rows, are: {listed(names)}."
    )


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _named(field: Field) -> str:
    count, noun = len(field.values), "value" if field.kind == "choice" else "type"
    notes = [f"{count} {noun}{'s' * (count != 1)}"] * (count > 0)
    if field.form == "number":
        notes.append("a list of numbers" if field.many else "a number")
    elif field.many:
        notes.append("a list")
    return f"{field.name} ({', '.join(notes)})" if notes else field.name
