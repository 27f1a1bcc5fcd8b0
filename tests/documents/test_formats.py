"""Each format, with translators whose output is known: one copies, and one writes capitals."""

import re
from pathlib import Path

import polib
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smallforge import InputError
from smallforge.documents.files import common_format, output_encoding, translated
from smallforge.documents.formats import markdown
from smallforge.documents.formats.registry import format_of
from smallforge.documents.pieces import Languages, Source
from smallforge.documents.translator import DocumentTranslator


def translate(suffix, text, change=str.upper, target="de"):
    """The translation, and what the model was asked."""
    asked = []

    def model(texts, _):
        asked.extend(texts)
        return list(map(change, texts))

    translator = DocumentTranslator(model, Languages("en", target))
    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)
    blocks = format_of(Path(f"a{suffix}")).read(Source(lines, "a", translator.languages))
    return "".join(translator.stream(blocks)), asked


BITS = [
    *("the dog", "runs far away from the old harbour", "It rains.", "Dr. Lind", "3.50", "Why?"),
    *(" ", " ", " ", "  ", "\n", "\n", "\t", ", ", ": ", "\u00a0", '"', "(", ")", "X1", "711"),
    *("<i>", "</i>", "<br>", "{name}", "%s", "%d", "&amp;", "a@b.org", "https://b.org/a_b", "- "),
    *("**", "*", "_", "`", "[", "]", "](u)", "\\", "|", "\u00e9\U0001f600"),
]
BLOCKS = ["\n\n", "\n# ", "\n> ", "\n- ", "\n1. ", "\n```\n", "\n---\n", "\n| a | b |\n|-|-|\n| "]
inline = st.lists(st.sampled_from(BITS), max_size=14).map("".join)
prose = st.lists(st.sampled_from(BITS + BLOCKS), max_size=40).map("".join)


def subtitles(cues, head="", comma=","):
    times = "00:00:{0:02}{1}000 --> 00:00:{0:02}{1}900"
    return head + "".join(f"{n}\n{times.format(n, comma)}\n{c}\n\n" for n, c in enumerate(cues, 1))


DOCUMENTS = {
    ".en": prose,
    ".txt": prose,
    ".md": prose,
    ".srt": st.lists(inline, max_size=5).map(subtitles),
    ".vtt": st.lists(inline, max_size=5).map(lambda cues: subtitles(cues, "WEBVTT\n\n", ".")),
}


@pytest.mark.parametrize("suffix", DOCUMENTS)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(data=st.data(), newline=st.sampled_from(["\n", "\r\n", "\r"]))
def test_only_the_prose_of_a_document_changes(suffix, data, newline):
    text = data.draw(DOCUMENTS[suffix]).replace("\n", newline)
    assert translate(suffix, text, str)[0] == text
    # A word may move to a neighbouring line, but no character comes or goes.
    assert sorted(translate(suffix, text)[0].upper()) == sorted(text.upper())


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(inline.filter(bool), min_size=1, max_size=3, unique=True))
def test_a_translator_that_copies_fills_a_catalogue_with_its_own_messages(messages):
    text = "".join(f'msgid "{polib.escape(each)}"\nmsgstr ""\n\n' for each in messages)
    filled = translate(".po", text, str)[0]
    assert [(e.msgid, e.msgstr, e.fuzzy) for e in polib.pofile(filled)] == [
        (each, each, True) for each in messages
    ]
    assert translate(".po", filled) == (filled, [])


PAGE = """---
title: the harbour
---
# <The harbour> #

> <The boat left at
> dawn.> <Three men stood.>

- [x] <Bring> **<fresh water>** <and> `rope`.
- <Read the> [<map>](https://example.org/a_(b) "a title") <or> [the notes].

| <name> | <use> |
| --- | :-: |
| `sail` | <moves the boat> |

```sh
sail --speed 12
```

    indented code

(a-label)=

<summary><More></summary>

[the notes]: notes.md
"""


def test_markdown_keeps_all_but_its_prose():
    marked = re.compile(r"<(?!/?summary)((?:[^<>]|(?<=\n)>)+)(?<!\n)>")
    found, asked = translate(".md", marked.sub(lambda m: m[1], PAGE))
    assert found == marked.sub(lambda m: m[1].upper(), PAGE)
    assert {"The boat left at dawn.", "Bring [fresh water] and X1."} <= set(asked)


def test_a_long_page_is_read_in_stretches_that_cut_no_block(monkeypatch):
    page = (
        "Some text\ngoes on.\n\n```\ncode\n\nmore code\n\nend\n```\n\n- a list\n\n    item\n\n" * 5
    )
    whole = translate(".md", page)[0]
    monkeypatch.setattr(markdown, "_CHUNK_LINES", 3)
    assert translate(".md", page)[0] == whole
    assert whole.count("more code") == whole.count("ITEM") == 5


def test_what_a_model_writes_does_not_become_markup():
    assert (
        translate(".md", "May first\n", lambda _: "1. Mai *x* <b>")[0] == "1\\. Mai \\*x\\* \\<b>\n"
    )
    assert "50%% ab" in translate(".po", '#, c-format\nmsgid "a"\nmsgstr ""', lambda _: "50% ab")[0]


def test_a_wrapped_paragraph_is_read_whole_and_a_list_of_lines_is_not():
    first, second = "The boat left the harbour at dawn and the three", "men stood on its deck."
    assert translate(".txt", f"{first}\n{second}\n")[1] == [f"{first} {second}"]
    assert translate(".en", f"{first}\n{second}\n")[1] == [first, second]
    assert translate(".txt", "a dog\nthe cat.\n")[1] == ["a dog", "the cat."]


def test_a_sentence_is_translated_whole_and_shared_among_its_cues():
    german = {"When the rain stops, we will go.": "Wenn es nicht mehr regnet, gehen wir los."}
    cues = ["<i>When the rain stops,</i>", "<i>we will go.</i>", "{\\an8}- Yes\n- No"]
    found, asked = translate(".srt", subtitles(cues), lambda text: german.get(text, text))
    assert asked == [*german, "Yes", "No"]
    assert found == subtitles(
        ["<i>Wenn es nicht mehr regnet,</i>", "<i>gehen wir los.</i>", cues[2]]
    )


def test_dots_that_carry_a_sentence_into_the_next_cue_do_not_end_it():
    found, asked = translate(".srt", subtitles(["One wrong move...", "...and you fall.", "Oh..."]))
    assert asked == ["One wrong move and you fall.", "Oh..."]
    assert found == subtitles(["ONE WRONG MOVE...", "...AND YOU FALL.", "OH..."])


def test_each_link_in_a_row_of_links_is_translated_alone():
    row = "[![build status](a.svg)](b)\n[the manual](c) | [get help](d)\n"
    assert translate(".md", row)[1] == ["build status", "the manual", "get help"]
    assert translate(".md", "**Never** *ever*\n")[1] == ['[Never] "ever"']


def test_the_roles_and_links_of_a_sphinx_catalogue_are_kept():
    entry = 'msgid "See :py:func:`open` and `the site <http://a.org>`_ **right now**."\nmsgstr ""\n'
    assert translate(".po", entry)[1] == ["See X1 and X2 [right now]."]


def test_no_cue_is_left_empty_by_a_short_translation():
    assert translate(".srt", subtitles(["Hello"]), lambda _: "")[0] == subtitles(["Hello"])
    assert translate(".srt", subtitles(["thank", "you"]), lambda _: "Danke")[0] == subtitles(
        ["Danke", "Danke"]
    )


def test_webvtt_keeps_its_notes_names_and_settings():
    head = "WEBVTT a film\n\nNOTE a note\n\nintro\n00:01.000 --> 00:02.000 align:start\n<v Ann Lee>"
    assert translate(".vtt", f"{head}Hello &amp; bye\n")[0] == f"{head}HELLO &amp; BYE\n"


HEADER = 'msgid ""\nmsgstr ""\n"Language: {}\\n"\n"Plural-Forms: {}\\n"\n\n'


def test_a_catalogue_keeps_its_keys_contexts_and_finished_messages():
    head = HEADER.format("de", "nplurals=2; plural=(n != 1);") + "#: a.py:1\n"
    entry = 'msgctxt "menu"\nmsgid ""\n"_Save {name}\\a"\n'
    rest = '\nmsgid "Close"\nmsgstr "Zumachen"\n\n#~ msgid "Old"\n#~ msgstr ""\n'
    before = f'{head}#, python-brace-format\n{entry}msgstr ""\n{rest}'
    after = f'{head}#, fuzzy, python-brace-format\n{entry}msgstr "_SAVE {{name}}\\a"\n{rest}'
    assert translate(".po", before.replace("\n", "\r\n"))[0] == after.replace("\n", "\r\n")


@pytest.mark.parametrize(
    ("target", "forms"),
    [("de", ["ONE FILE", "%d FILES"]), ("ms", ["%d FILES"]), ("ru", ["%d FILES"] * 3)],
)
@pytest.mark.parametrize(
    "header", [("", "nplurals=INTEGER; plural=EXPRESSION;"), ("en", "nplurals=2; plural=n != 1;")]
)
def test_a_template_gets_the_plural_forms_of_its_language(target, forms, header):
    entry = 'msgid "One file"\nmsgid_plural "%d files"\nmsgstr[0] ""\nmsgstr[1] ""\n'
    template = HEADER.format(*header) + entry
    found = polib.pofile(translate(".pot", template, target=target)[0])
    assert list(found[0].msgstr_plural.values()) == forms
    assert found.metadata["Language"] == target
    assert found.metadata["Plural-Forms"].startswith(f"nplurals={len(forms)};")


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        (".po", HEADER.format("fr", ""), "is a catalogue for fr"),
        (".po", 'msgid "a"\nmsgstr "b\n', "line 2 cannot be read"),
        (".po", HEADER.format("en", "") + 'msgid "ok"\nmsgstr "Fine"', "line 6 has a msgstr"),
        (".po", 'msgid "a"\n', "has no msgstr"),
        (".srt", "Some text\n", "has no subtitles"),
        (".srt", "1\n00:00:01,000 --> soon\nHi\n", "line 2: the times"),
        (".HTML", "", "is HTML"),
        (".json.gz", "", "is JSON"),
    ],
)
def test_a_file_that_would_be_broken_is_refused(suffix, text, message):
    with pytest.raises(InputError, match=message):
        translate(suffix, text)


def test_an_output_is_named_for_the_format_of_its_input():
    assert common_format(None, Path("a.md")).name == "Markdown"
    assert common_format(Path("a.pot"), Path("de.po")).name == "PO"
    with pytest.raises(InputError, match=r"End its name in \.srt"):
        common_format(Path("a.srt"), Path("a.vtt"))


def test_a_byte_order_mark_is_kept_and_never_added():
    Path("a.md").write_bytes(b"\xef\xbb\xbfa")
    Path("b.md").write_bytes(b"a")
    assert [output_encoding(Path(n), "utf-8") for n in ("a.md", "b.md")] == ["utf-8-sig", "utf-8"]


def copied(name, text):
    (path := Path(name)).write_text(text)
    translator = DocumentTranslator(lambda texts, _: texts, Languages())
    return "".join(translated(path, "utf-8", format_of(path), translator))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<?xml version="1.0"?>\n', "starts as XML"),
        ('{\n  "save": "Save"\n}\n', "starts as JSON"),
        ('# A catalogue\n\nmsgid "a"\nmsgstr ""\n', r"starts as PO.* in \.po"),
        (subtitles(["Hello"]), r"starts as SubRip.* in \.srt"),
    ],
)
def test_a_structured_file_is_refused_whatever_its_name(text, message):
    with pytest.raises(InputError, match=message):
        copied("app.ts", text)


def test_text_that_only_mentions_a_format_is_text():
    text = '# Notes\n\n{name} writes\nmsgid "a"\n'
    assert copied("a.txt", text) == text


@pytest.mark.parametrize(
    ("name", "unit", "fault"),
    [("a.po", 'msgid "a"\nmsgstr ""\n\n', "oops"), ("a.srt", subtitles(["a"]), "1:00 --> soon")],
)
def test_a_fault_at_the_end_is_found_before_the_model_works(name, unit, fault):
    (path := Path(name)).write_text(unit * 600 + fault)
    translator = DocumentTranslator(lambda *_: pytest.fail("The model was asked."), Languages())
    with pytest.raises(InputError, match="line"):
        next(translated(path, "utf-8", format_of(path), translator))


@pytest.mark.parametrize(
    ("suffix", "unit"),
    [
        (".txt", "A dog runs.\n"),
        (".md", "A dog runs.\n\n"),
        (".srt", subtitles(["A dog runs."])),
        (".po", 'msgid "A dog runs."\nmsgstr ""\n\n'),
    ],
)
def test_the_start_of_a_long_document_is_written_before_its_end_is_read(suffix, unit):
    lines = iter(unit.splitlines(keepends=True) * 10_000)
    translator = DocumentTranslator(lambda texts, _: [t.upper() for t in texts], Languages())
    blocks = format_of(Path(f"a{suffix}")).read(Source(lines, "a", Languages()))
    assert "A DOG RUNS." in next(translator.stream(blocks, at_once=20))
    assert len(list(lines)) > 0.8 * 10_000 * unit.count("\n")
