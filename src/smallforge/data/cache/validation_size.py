"""How many rows with answers are held out for validation, unless the user says."""

from smallforge.data.stored import VAL_FRACTION

_FEWEST, _LARGEST_SHARE = 40, 0.2
"""A small file gives this many rows, but never more than this share."""
_ENOUGH = 300
"""An accuracy on this many rows, and a confidence calibrated on them, is off by about 0.02."""
_NEEDED_FOR_TRAINING, _SHARE_OF_THE_REST = 1000, 0.25
"""A file works up to `_ENOUGH` with this share of the rows that it has beyond this many."""


def validation_rows(rows: int) -> float:
    affordable = min(_SHARE_OF_THE_REST * (rows - _NEEDED_FOR_TRAINING), _ENOUGH)
    return min(max(VAL_FRACTION * rows, _FEWEST, affordable), _LARGEST_SHARE * rows)
