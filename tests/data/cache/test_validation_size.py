from pathlib import Path

import pytest
from helpers import write_rows

from smallforge.config.settings import DataSettings
from smallforge.data.validation_rows import held_out_rows


@pytest.mark.parametrize(
    ("rows", "columns", "options", "expected"),
    [
        (60, ["completion"], {}, 12),
        (400, ["chosen", "rejected"], {}, 40),
        (2080, ["completion"], {}, 270),
        (2080, ["completion"], {"stratify": True}, 270),
        (3000, ["completion"], {}, 300),
        (60, ["completion"], {"val_fraction": 0.05}, 3),
        (60, ["completion"], {"reader_version": 2}, 3),
    ],
)
def test_a_small_file_of_answers_gives_enough_validation_rows(rows, columns, options, expected):
    made = [{"prompt": f"row {n}"} | {name: name for name in columns} for n in range(rows)]
    data = DataSettings(dataset=str(write_rows(Path("rows.jsonl"), made)), **options)
    assert len(held_out_rows(data, whole=False)) == pytest.approx(expected, abs=1)
