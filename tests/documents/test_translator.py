import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smallforge.documents.pieces import Languages
from smallforge.documents.suspects import problems
from smallforge.documents.translator import DocumentTranslator, Suspect


def translate(lines, change, source="en", target="de"):
    translator = DocumentTranslator(lambda ts, _: list(map(change, ts)), Languages(source, target))
    return translator.lines(lines), translator.report


def test_every_sentence_of_a_line_is_translated():
    found, report = translate(["Dr. Lind paid 3.50 euros. He left! <b>Why?</b> No."], "({})".format)
    assert found == ["(Dr. Lind paid 3.50 euros.) (He left!) <b>(Why?)</b> (No.)"]
    assert (report.sentences, report.protected, report.fallbacks) == (4, 2, 0)


@pytest.mark.parametrize(
    "marked",
    [
        '"<Come here.> <I want you.> <It is late," said Tom.> <He left.>',
        "<He said: \u201cCome here.> <I want you.>\u201d <Then he left.>",
        "'<Don't go.> <It isn't late.>'",
        "<(See below.)> (<It is long.> <Really.>)",
        '<"Why?" he said.> <"Go!" she said.>',
        '<It ended.> "<Come here.> <Sit down.>"',
        "<Run it with `ls`.> <Monkeys like it.>",
    ],
)
def test_sentences_are_found_in_quotations_and_brackets_and_after_code(marked):
    assert translate([re.sub("[<>]", "", marked)], "<{}>".format)[0] == [marked]


def test_sentences_are_joined_as_the_target_language_joins_them():
    chinese = {"Hello.": "你好。", "Thanks.": "谢谢。"}
    english = {value: key for key, value in chinese.items()}
    assert translate(["Hello. Thanks."], chinese.get, "en", "zh")[0] == ["你好。谢谢。"]
    assert translate(["你好。谢谢。"], english.get, "zh", "en")[0] == ["Hello. Thanks."]


KEPT = [
    *("%s", "%1$s", "%(name)s", "%-5.2f", "%lu", "%1", "{}", "{name}", "{0:>4}", "{{ user }}"),
    *("${HOME}", "$HOME", "<file>", "&nbsp;", "`a b`", "--dry-run", "/etc/hosts", "max_steps"),
    *("https://example.org/a?b=c", "ann@example.org", "setup.py", "<code>a b</code>", "\U0001f600"),
    *("@team/docs", "->"),
]


@pytest.mark.parametrize("word", KEPT)
def test_the_model_never_sees_what_has_to_be_kept(word):
    assert translate([f"Use {word}."], {"Use X1.": "X1 nehmen."}.get)[0] == [f"{word} nehmen."]


def test_a_hyphen_or_slash_after_an_accent_is_prose():
    assert translate(["Café-Bar, été/hiver"], str.upper)[0] == ["CAFÉ-BAR, ÉTÉ/HIVER"]


def test_named_placeholders_may_change_places_and_positional_ones_may_not():
    def backwards(text):
        return " ".join(reversed(text.split()))

    found, report = translate(["{a} before {b}", "%s comes before %d"], backwards)
    assert found == ["{b} before {a}", "%s before comes %d"]
    assert (report.fallbacks, report.fallback_lines) == (1, [2])


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*KEPT, "a dog", "runs.", "It", "<i>so big</i>"])), st.randoms())
def test_markup_survives_a_model_that_drops_repeats_and_shuffles(words, rng):
    def careless(text):
        found = [w for w in text.split() for _ in range(rng.choice([0, 1, 1, 1, 1, 2]))]
        return " ".join(rng.sample(found, len(found)))

    line = " ".join(words)
    (found,), _ = translate([line], careless)
    assert [found.count(w) for w in KEPT] == [line.count(w) for w in KEPT]
    assert re.findall("</?i>", found) == re.findall("</?i>", line)


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        ("The boat left the harbour at dawn today.", "Boot.", ["far too short"]),
        ("Yes.", "Ja, das ist eine sehr lange Antwort darauf.", ["far too long"]),
        ("The boat left the harbour.", "Das Boot Boot Boot Boot Boot", ["looping"]),
        ("The boat left the harbour.", "Das Boot ist soooooooooo", ["looping"]),
        ("The boat left.", "The boat left.", ["unchanged"]),
        ("It costs 12 euros.", "Es kostet 21 Euro.", ["the number 12 is missing"]),
        ("It costs 1,200.50 at 09:30.", "Es kostet 1 200,50 um 9.30.", []),
        ("The 12 boats left the harbour at dawn.", "\u0661\u0662 艘船在黎明离港。", []),
    ],
)
def test_what_looks_wrong(source, translation, expected):
    assert problems(source, translation) == expected


def test_a_line_for_which_the_model_writes_nothing_is_named():
    found, report = translate(["", "A dog."], lambda _: "")
    assert found == ["", ""]
    assert report.suspects == [Suspect(2, "the model wrote nothing")]
