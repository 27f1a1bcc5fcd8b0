"""Workbooks, CoNLL and SQuAD, and the naming of binary files that are none of them."""

import datetime
import gzip
import json
import random
import sys
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from workbook_files import write_workbook

from smallforge import InputError
from smallforge.config.settings import DataSettings
from smallforge.data.readers import registry, workbooks
from smallforge.data.readers.options import ReadOptions
from smallforge.data.readers.sources import Document, open_source

HEADER = ["Prompt", "Completion"]
BOOK = Path("a.xlsx")


def read(name, content=None, **settings):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    source = open_source(str(name), DataSettings(**settings))
    found = [
        "".join(each.pieces)
        if isinstance(each, Document)
        else each and tuple(message["content"] for message in each.messages)
        for each in source.items()
    ]
    return found, " ".join(source.notes())


def test_cells_are_read_as_a_person_sees_them():
    shown = {3.0: "3", 0.1 + 0.2: "0.3", 1e-7: "0.0000001", 4915112345678: "4915112345678"}
    shown |= {"007": "007", True: "TRUE", datetime.date(2024, 2, 29): "2024-02-29"}
    rows = [["My questions"], [], HEADER, *(["a", value] for value in shown), ["", ""]]
    assert read(write_workbook(BOOK, {"One": rows}))[0] == [("a", text) for text in shown.values()]


def test_a_label_that_is_merged_over_rows_belongs_to_each():
    write_workbook(BOOK, {"One": [HEADER, ["a", "yes"], ["b", ""], ["c", ""]]}, merged="B2:B3")
    assert read(BOOK)[0] == [("a", "yes"), ("b", "yes"), None]


def test_each_visible_sheet_with_the_columns_is_read():
    sheets = {name: [HEADER, [name, "x"]] for name in ("May", "June", "Old")}
    write_workbook(BOOK, {"Notes": [["Filled in weekly."]], "Empty": []} | sheets, hidden=["Old"])
    found, notes = read(BOOK)
    assert found == [("May", "x"), ("June", "x")]
    assert "Read the sheets May, June of a.xlsx." in notes and "not read: Notes, Old." in notes
    assert read(BOOK, sheet="old") == ([("Old", "x")], "")
    with pytest.raises(InputError, match="Its sheets are Notes, May, June, Old"):
        read(BOOK, sheet="July")


def test_the_sheets_that_are_read_are_named_whenever_there_are_several():
    rows = [HEADER, ["a", "b"]]
    assert "the sheets A, B of" in read(write_workbook(BOOK, {"A": rows, "B": rows}))[1]
    assert "the sheet A of" in read(write_workbook(BOOK, {"A": rows, "B": [["Notes"]]}))[1]
    assert not read(write_workbook(BOOK, {"A": rows, "B": []}))[1]


def test_a_test_sheet_is_never_trained_on_unasked():
    write_workbook(BOOK, {name: [HEADER, [name, "x"]] for name in ("Train", "Test set")})
    with pytest.raises(InputError, match="Choose one with --sheet"):
        read(BOOK)


def test_messages_name_the_columns_and_rows_of_a_sheet():
    write_workbook(BOOK, {"One": {3: ["Title"], 4: ["Question", "Solution"], 5: ["a", "b", "c"]}})
    with pytest.raises(InputError, match="sheet One: The columns are question, solution"):
        read(BOOK)
    found, notes = read(BOOK, prompt_column="Question", response_column="Solution")
    assert found == [("a", "b")]
    assert "from row 5 on, have text in a column without a name" in notes
    numbered = read(BOOK, no_header=True, prompt_column="3", response_column="1")
    assert numbered[0] == [None, None, ("c", "a")]


def test_columns_can_be_kept_as_written():
    Path("a.csv").write_text("Ticket ID,Text,\n7,a,b\n")
    data = DataSettings()
    options = ReadOptions(data, registry.shapes_of(data), [], as_written=True)
    book = write_workbook(BOOK, {"One": [["Ticket ID", "Text"], [7, "a", "b"]]})
    for path in (Path("a.csv"), book):
        [row] = registry.rows_of(path, options)
        assert row.values == {"Ticket ID": "7", "Text": "a", "column 3": "b"}


def test_a_workbook_that_is_damaged_or_too_large_is_refused(monkeypatch):
    with pytest.raises(InputError, match="cannot be read as a workbook"):
        read(BOOK, "prompt,completion\n")
    monkeypatch.setattr(workbooks, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(InputError, match="unpacks to over 100 bytes"):
        read(write_workbook(BOOK, {"One": [HEADER]}))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")
def test_a_stray_cell_cannot_take_all_memory():
    write_workbook(BOOK, {"One": {1: HEADER, 1_000_000: [""] * 90 + ["stray"]}})
    with pytest.raises(InputError, match="far more time or memory"):
        read(BOOK)


def test_a_released_run_reads_its_folder_as_before():
    Path("data").mkdir()
    Path("data/a.txt").write_text("prose")
    Path("data/train.conll").write_text("Ada B-name\n")
    Path("data/test.conll").write_text("Bo B-name\n")
    write_workbook(Path("data/b.xlsx"), {"One": [HEADER, ["a", "b"]]})
    assert read("data", reader_version=2)[0] == ["prose", "Bo B-name\n", "Ada B-name\n"]
    assert read("data")[0] == [("Ada", '{"name": "Ada"}')]


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.pdf", b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n", "a PDF document"),
        ("a.csv", b"\x89PNG\r\n\x1a\n\0\0", "a PNG image"),
        ("a.jsonl", gzip.compress(b"{}"), "a gzip file"),
        ("a.db", b"SQLite format 3\0", "an SQLite database"),
        ("a.dat", random.Random(0).randbytes(999), "a binary file of an unknown kind"),
        ("a.docx", "word/document.xml", "a Word document"),
        ("a.csv", "xl/workbook.xml", "a workbook"),
        ("a.zip", "a.csv", "a zip archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_binary_file_is_named_for_what_it_is(name, content, kind):
    if isinstance(content, str):
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr(content, "a")
    with pytest.raises(InputError, match=f"^{name} is {kind}") as raised:
        read(name, None if isinstance(content, str) else content)
    assert "encoding" not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "cp1251"])
def test_text_in_another_encoding_still_gets_that_advice(encoding):
    with pytest.raises(InputError, match="--encoding"):
        read("a.txt", ("Добрый день, world.\n" * 9).encode(encoding))


def tags_of(spans, scheme):
    previous = None
    for kind, length in spans:
        marks = ["B"] + ["I"] * (length - 1)
        if scheme == "IOB1" and kind != previous:
            marks[0] = "I"
        elif scheme in ("BIOES", "BIOLU"):
            marks[-1] = scheme[3 if length > 1 else 4]
        yield from (f"{mark}-{kind}" if kind else "O" for mark in marks)
        previous = kind


@given(
    st.lists(st.tuples(st.sampled_from([None, "a", "b-c"]), st.integers(1, 3)), min_size=1),
    st.sampled_from(["BIO", "IOB1", "BIOES", "BIOLU"]),
    st.sampled_from(["{1} {2}", "{1} NN B-NP {2}", "{0}\t{1}\t{2}\tO", "{2}\t{1}"]),
)
def test_every_scheme_and_layout_of_conll_gives_the_same_spans(spans, scheme, layout):
    texts = [" ".join(f"w{at}.{n}" for n in range(length)) for at, (_, length) in enumerate(spans)]
    tagged = zip(" ".join(texts).split(), tags_of(spans, scheme), strict=True)
    lines = "\n".join(layout.format(n, *each) for n, each in enumerate(tagged, start=1))
    expected = {}
    for (kind, _), text in zip(spans, texts, strict=True):
        expected[kind] = [*expected.get(kind, []), text]
    expected = {k: v if len(v) > 1 else v[0] for k, v in expected.items() if k}
    found, _ = read("a.conll", f"-DOCSTART- -X- O O\n\n# id = 1\n{lines}\n \n\n{lines}")
    assert found == [(" ".join(texts), json.dumps(expected))] * 2


def test_conll_keeps_hashtags_and_writes_chinese_without_spaces():
    found, _ = read("a.conll", "#fun O\n# O\n\n在 O\n北 B-town\n京 I-town\n")
    assert found == [("#fun #", "{}"), ("在北京", '{"town": "北京"}')]


@pytest.mark.parametrize("line", ["Ada", "Ada PERSON", "New York B-town"])
def test_a_line_of_conll_without_its_tag_is_refused(line):
    with pytest.raises(InputError, match="line 3 should have 2 columns"):
        read("a.conll", f"Ask O\nfor O\n{line}\n")


def test_squad_gives_a_row_for_each_question_nested_or_flat():
    answers = {"Where?": ["shed", "the shed"], "Why?": []}
    qas = [{"question": q, "answers": [{"text": t} for t in a]} for q, a in answers.items()]
    nested = {"version": "v2.0", "data": [{"paragraphs": [{"context": "In a shed.", "qas": qas}]}]}
    flat = [
        {"context": "In a shed.", "question": q, "answers": {"text": answers[q]}} for q in answers
    ]
    for content in (nested, flat):
        found, notes = read("a.json", json.dumps(content))
        assert found == [("In a shed.\n\nWhere?", "shed"), ("In a shed.\n\nWhy?", "unanswerable")]
        assert "1 questions of a.json have no answer" in notes
        assert "1 questions of a.json have several answers" in notes
    assert read("a.json", prompt_template="{question}")[0][0] == ("Where?", "shed")
    del qas[1]["question"]
    with pytest.raises(InputError, match="question 2 lacks 'question'"):
        read("a.json", json.dumps(nested))
