"""Several columns of a table as the fields of one answer."""

from pathlib import Path

import pytest

from smallforge import InputError
from smallforge.config.settings import DataSettings
from smallforge.data.readers.sources import open_source
from smallforge.data.rows.answer_columns import AnswerColumns
from smallforge.data.rows.labelled import labelled_of

TABLE = (
    "Orders\n\nText;City;Label;Note\n8 lamps to Århus;Århus ;0;a\nA desk; ;1;b\nNot done yet;;;c\n"
)


def read(content, **columns):
    Path("rows.csv").write_text(content, "utf-8")
    source = open_source("rows.csv", DataSettings(**columns))
    return [item and tuple(labelled_of(item)) for item in source.items()], source


@pytest.mark.parametrize("prompt", [{"prompt_column": "text"}, {"prompt_template": "{text}"}])
def test_the_columns_become_an_object_in_the_order_and_spelling_given(prompt):
    rows, source = read(TABLE, response_column="label, CITY", **prompt)
    assert rows == [
        ("8 lamps to Århus", '{"label": "0", "CITY": "Århus"}'),
        ("A desk", '{"label": "1", "CITY": null}'),
        None,
    ]
    assert source.first_empty() == "rows.csv, line 6"


def test_a_column_whose_own_name_has_a_comma_is_read_as_it_is():
    rows, _ = read('text,a,b,"a,b"\nt,1,2,whole\n', prompt_column="text", response_column="a,b")
    assert rows == [("t", "whole")]


@pytest.mark.parametrize(
    ("named", "said"), [("city,town", "Asked for: text, city, town"), ("city,text", "prompt")]
)
def test_a_column_that_is_missing_or_is_the_prompt_is_refused(named, said):
    with pytest.raises(InputError, match=said):
        read("text,city\nt,Oslo\n", prompt_column="text", response_column=named)


def test_an_answer_splits_into_its_columns_and_a_broken_one_into_empty_cells():
    split = AnswerColumns("Price, City").split
    assert split('{"Price": 1.50, "other": 1}') == {"Price": "1.50", "City": None}
    assert split('{"Price": 1') == split("[1]") == split("") == {"Price": None, "City": None}
