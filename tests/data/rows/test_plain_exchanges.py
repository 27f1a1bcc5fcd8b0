from pathlib import Path

import pytest

from smallforge import InputError
from smallforge.config.settings import DataSettings
from smallforge.data.readers.prompts import read_prompts
from smallforge.data.validation_rows import held_out_rows


def read(table):
    Path("rows.csv").write_text(table)
    return held_out_rows(DataSettings(dataset="rows.csv"), whole=True)


def said(conversation):
    return [message["content"] for message in conversation.messages]


@pytest.mark.parametrize(
    "header", ["prompt,response", "Question,Answer", "input,output", "query,completion"]
)
def test_the_usual_names_need_no_flags_in_training_or_as_input(header):
    assert list(map(said, read(f"{header}\nwhy,because\n"))) == [["why", "because"]]
    assert list(map(said, read_prompts(Path("rows.csv"), DataSettings()))) == [["why"]]


def test_another_shape_in_the_same_row_comes_first():
    assert read("question,answer,text\nwhy,because,all\n") == ["all"]
    [row] = read("context,question,answer\nIn a shed.,where,shed\n")
    [prompt] = read_prompts(Path("rows.csv"), DataSettings())
    assert "In a shed." in said(row)[0] and said(prompt) == said(row)[:1]


def test_a_second_column_of_the_prompt_is_never_left_out():
    with pytest.raises(InputError, match="Both question and choices"):
        read("question,choices,answer\nwhich,a or b,a\n")
    with pytest.raises(InputError, match="Both question and choices"):
        read_prompts(Path("rows.csv"), DataSettings())
