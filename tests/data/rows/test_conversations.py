"""What is learnt from each dialect, with our own template."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import write_rows

from smallforge import InputError
from smallforge.config.settings import DataSettings
from smallforge.data.batching.batches import IGNORE
from smallforge.data.batching.sequences import Sequences
from smallforge.planning.rules.corpus import load_corpus


def corpus_of(*rows, name="rows.jsonl", **settings):
    if rows:
        write_rows(Path(name), rows)
    return load_corpus(DataSettings(dataset=name, tokenizer="byte", **settings), whole=True)


def marked(corpus, train_all=False):
    """Each example, with what is learnt in brackets."""
    examples, found = Sequences(corpus.val, 999, 0, None, train_all), []
    for key in range(len(examples)):
        _, ids, mask = examples.example(key)
        targets = examples.collate(examples.evaluation_keys()[:1] * 0 + key).targets
        assert examples.count_targets([key]) == (targets != IGNORE).sum()
        text = ""
        for index, learnt in zip(ids, mask, strict=True):
            token = corpus.vocabulary.tokenizer.backend.decode([index], False)
            text += f"⟦{token}⟧" if learnt else token
        found.append(text.replace("⟧⟦", ""))
    return found


def user(content, **more):
    return {"role": "user", "content": content, **more}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def sharegpt(*pairs):
    return [{"from": who, "value": value} for who, value in pairs]


Q, A = user("Q"), answer("A")
EXCHANGE = "<|user|>\nQ\n<|assistant|>\n⟦A</s>⟧"
TOOL = {"name": "add", "parameters": {"maximum": 9}}
ADD = {"name": "add", "arguments": {"a": 1, "b": [2.5, True]}}
SPELLED = ADD | {"arguments": json.dumps(ADD["arguments"], separators=(",", ":"))}
PADDED = ADD | {"arguments": ADD["arguments"] | {"town": None}}
REPLY = {"role": "tool", "content": '{"sum": 3}'}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q, answer(None, tool_calls=[{"function": ADD}]), REPLY, A], "tools": [TOOL]},
        {
            "messages": [Q, answer("", tool_calls=[{"id": "1", "function": SPELLED}]), REPLY, A],
            "tools": json.dumps([TOOL]),
        },
        {
            "messages": [Q, answer(None, tool_calls=[PADDED]), REPLY | {"content": {"sum": 3}}, A],
            "tools": [json.dumps(TOOL)],
        },
        {
            "messages": [Q, answer(None, function_call=SPELLED), REPLY | {"role": "function"}, A],
            "functions": [TOOL],
        },
        {
            "conversations": sharegpt(
                ("human", "Q"),
                ("function_call", json.dumps(ADD)),
                ("observation", REPLY["content"]),
                ("gpt", "A"),
            ),
            "tools": json.dumps([TOOL]),
        },
    ],
)
def test_a_call_is_learnt_and_the_tools_and_the_reply_are_context(row):
    assert marked(corpus_of(row)) == [
        '<|system|>\n<tools>\n{"name": "add", "parameters": {"maximum": 9}}\n</tools>\n'
        "<|user|>\nQ\n<|assistant|>\n"
        '⟦<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": [2.5, true]}}\n'
        "</tool_call></s>⟧\n"
        '<|user|>\n<tool_response>\n{"sum": 3}\n</tool_response>\n<|assistant|>\n⟦A</s>⟧'
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user([{"type": "text", "text": "Q"}]), answer(["A"], tool_calls=None)]},
        {"messages": [Q, answer(None, refusal="A")], "tools": [], "label": True},
        {"conversations": sharegpt(("Prompter", "Q"), ("chatgpt", "A")), "weight": 1.0},
        {"prompt": [Q], "completion": "A"},
        {"prompt": "Q", "completion": [A]},
        {"prompt": json.dumps([Q]), "completion": json.dumps([A])},
        {"instruction": "Q", "input": float("nan"), "system": None, "output": "A", "history": []},
        {"instruction": "Q", "output": None, "response": "A", "label": "travel"},
    ],
)
def test_other_spellings_of_one_exchange(row):
    assert marked(corpus_of(row)) == [EXCHANGE]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q, answer("A", reasoning_content="R")]},
        {"messages": [Q, answer("A", thinking="R")]},
        {"messages": [Q, answer([{"type": "thinking", "thinking": "R"}, {"text": "A"}])]},
        {"messages": [Q, answer("<think>\nR\n</think>\n\nA")]},
        {"messages": [Q, answer("<think>\nR\n</think>\n\nA", reasoning_content="R")]},
        {"instruction": "Q", "reasoning": "R", "output": "A"},
    ],
)
def test_reasoning_is_learnt_once_however_it_is_given(row):
    assert marked(corpus_of(row)) == [EXCHANGE.replace("⟦", "⟦<think>\nR\n</think>\n\n")]


@pytest.mark.parametrize("history", [[["H", "I"]], '[["H", "I"]]', [user("H"), answer("I")]])
def test_earlier_turns_come_first(history):
    row = {"system": "S", "instruction": "Q", "output": "A", "history": history}
    earlier = "<|system|>\nS\n<|user|>\nH\n<|assistant|>\n⟦I</s>⟧\n"
    assert marked(corpus_of(row)) == [earlier + EXCHANGE]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q, answer("NO", weight=0), Q, answer("A", weight=1)]},
        {"messages": [Q, answer("NO", train=False), Q, A, Q, answer("LATER", weight=0)]},
        {"prompt": [Q, answer("NO"), Q], "completion": [A]},
    ],
)
def test_an_answer_that_is_only_context_is_never_learnt(row):
    corpus = corpus_of(row)
    assert marked(corpus) == ["<|user|>\nQ\n<|assistant|>\nNO</s>\n" + EXCHANGE]
    assert marked(corpus, train_all=True) == [
        "⟦<|user|>\nQ\n<|assistant|>\n⟧NO</s>⟦\n<|user|>\nQ\n<|assistant|>\nA</s>⟧"
    ]


def test_what_is_passed_over_is_counted_and_listed_once(capsys):
    bad = [{"label": False}, {"label": "False"}, {"kto_tag": 0}, {"label": "bad"}, {"weight": 0}]
    corpus = corpus_of(
        *({"prompt": "Q", "completion": "NO", "id": 7} | fields for fields in bad),
        {"messages": [Q, answer("NO", weight=0)]},
        {"messages": [Q, answer(None)]},
        {"messages": [user("Q", sent="noon"), answer(" "), Q, A], "id": 8, "blank": None},
    )
    assert marked(corpus) == ["<|user|>\nQ\n<|assistant|>\n </s>\n" + EXCHANGE]
    assert capsys.readouterr().err.splitlines() == [
        "warning: Left out 6 rows of rows.jsonl whose label or weight says not to learn them. "
        "If a label means something else, pass --ignore-fields label.",
        "warning: 1 answers of rows.jsonl are empty, and are only context.",
        "warning: These columns of rows.jsonl are not used: id, sent.",
        "warning: Left out 1 rows of rows.jsonl whose text or answer is empty "
        "(first: rows.jsonl, line 7).",
    ]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("weight", {"messages": [Q, answer("A", weight=0.5)]}),
        ("label", {"messages": [Q, A], "label": 3}),
        ("label", {"messages": [Q, A], "label": "No"}),
        ("images", {"messages": [Q, A], "images": ["a.png"]}),
        ("loss_scale", {"messages": [Q, answer("A", loss_scale=2)]}),
        ("history", {"instruction": "Q", "output": "A", "history": "long ago"}),
        ("tools", {"messages": [Q, A], "tools": "a hammer"}),
        ("tools", {"messages": [Q, A], "tools": json.loads('{"a":' * 150 + "1" + "}" * 150)}),
    ],
)
def test_a_field_that_cannot_be_used_is_refused_by_name_until_it_is_ignored(name, row):
    with pytest.raises(InputError, match=f"line 1: {name} .*--ignore-fields {name}"):
        corpus_of(row)
    assert marked(corpus_of(row, ignore_fields=[name])) == [EXCHANGE]


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        (user([{"type": "image_url", "image_url": {"url": "a.png"}}]), "'image_url'"),
        ({"role": "narrator", "content": "x"}, "'narrator'"),
        (answer(None, tool_calls=[{"name": "f", "arguments": "{open"}]), "call to f"),
    ],
)
def test_a_message_that_cannot_be_read_is_named(message, problem):
    with pytest.raises(InputError, match=f"line 1: .*{problem}"):
        corpus_of({"messages": [Q, message, A]})


def test_a_changed_weight_is_changed_data():
    rows = [{"messages": [Q, answer("B", weight=weight), Q, A]} for weight in (0, 1)]
    assert corpus_of(rows[0]).fingerprint != corpus_of(rows[1]).fingerprint


def test_our_own_template_needs_neither_transformers_nor_a_second_process(chats):
    program = (
        "import sys; sys.modules['transformers'] = sys.executable = None\n"
        "from smallforge.config.settings import DataSettings\n"
        "from smallforge.planning.rules.corpus import load_corpus\n"
        "load_corpus(DataSettings(dataset=sys.argv[1], split_seed=77))"
    )
    subprocess.run([sys.executable, "-c", program, chats], check=True)
