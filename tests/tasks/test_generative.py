import json
import random

import pytest
import torch
from helpers import WORDS, assert_same_weights, train_until_crash, write_rows

import smallforge
from smallforge import InputError

SMALL = {"size": "tiny", "tokenizer": "byte", "seq_len": 96, "device": "cpu", "batch_size": 4}


def trips(count=80):
    rng, rows = random.Random(0), []
    for number in range(count):
        mode, place = rng.choice(["bus", "car"]), f"{rng.choice(WORDS)}{number}"
        answer = json.dumps({"by": mode.upper(), "to": place}, separators=(",", ":"))
        rows.append({"prompt": f"{mode} to {place}", "completion": answer})
    return rows


@pytest.fixture(scope="module")
def base(shared, text):
    smallforge.train(text, output_dir=shared / "byte-base", max_steps=1, **SMALL)
    return shared / "byte-base"


@pytest.fixture(scope="module")
def fields(shared, base):
    data = write_rows(shared / "trips.jsonl", trips())
    return smallforge.finetune(base, data, output_dir=shared / "trips", max_steps=2)


def test_json_answers_are_fields_and_an_untrained_model_keeps_their_form(fields):
    run = smallforge.load(fields.run_dir)
    assert run.settings.training.task == "fields"
    answer = json.loads(text := run.chat("bus to Oslo"))
    assert text == json.dumps(answer, separators=(",", ":")) and list(answer) == ["by", "to"]
    assert answer["by"] in ("BUS", "CAR") and answer["to"] in "bus to Oslo"
    assert not run.chat("bus to Oslo", schema=False, max_new_tokens=6).startswith('{"by":')


def test_each_message_is_answered_without_the_earlier_ones(fields):
    run = smallforge.load(fields.run_dir)
    chat = run.conversation()
    for message in ("car to Rome", "bus to Oslo"):
        chat.ask(message, run.sampling())
    assert [turn["content"] for turn in chat.turns[::2]] == ["bus to Oslo"]


def test_eval_keeps_the_keys_of_answers_and_adds_those_of_fields(fields, cli):
    scores = cli("eval", fields.run_dir, json=True).json
    assert scores["valid_json"] == scores["stopped"] == 1
    assert {"loss", "chrf", "macro_f1", "confusions"} <= scores.keys()
    assert scores["per_field"].keys() == {"by", "to"} and scores["baseline"]["name"]
    assert scores["exact_match"] == fields.task_scores["exact_match"]
    # Half a row is added to each side.
    right = scores["exact_match"] * scores["rows"]
    assert scores["mean_confidence"] == pytest.approx(
        (right + 0.5) / (scores["rows"] + 1), abs=0.01
    )


def test_scoring_the_best_weights_leaves_the_last_ones_and_a_resumed_run_is_the_same(
    base, tmp_path
):
    data = write_rows(tmp_path / "trips.jsonl", trips(40))
    options = {"max_steps": 2, "lr": 20.0, "eval_every": 1, "save_every": 1}
    result = smallforge.finetune(base, data, output_dir="whole", **options)
    assert result.best_val_loss < result.val_loss
    smallforge.finetune(base, data, output_dir="chat", task="chat", **options)
    assert_same_weights("whole", "chat")
    train_until_crash(2, dataset=data, output_dir="cut", set={"base.path": str(base)}, **options)
    smallforge.resume("cut")
    assert_same_weights("whole", "cut")
    assert smallforge.load("cut").call == smallforge.load("whole").call
    scores = smallforge.load("whole").evaluate()
    assert scores["examples"][0]["text"] == result.task_scores["examples"][0]["text"]


@pytest.mark.parametrize("family", ["causal", "t5"])
def test_a_generative_model_gives_only_labels_that_it_was_trained_on(family, base, pretrained):
    rows = [
        {"text": f"{a} {b}", "label": "cat" if a < b else "old dog"} for a in WORDS for b in WORDS
    ]
    start = base if family == "causal" else pretrained(family)
    result = smallforge.finetune(start, rows, task="labels", output_dir="run", max_steps=1)
    assert result.task_scores["per_label"].keys() == {"cat", "old dog"}
    torch.manual_seed(0)
    assert set(smallforge.load("run").chat(WORDS, temperature=2)) <= {"cat", "old dog"}


def test_fields_are_refused_by_the_cause(base, pretrained):
    rows = [*trips(40), *({"prompt": f"walk {n}", "completion": "On foot."} for n in range(5))]
    with pytest.raises(InputError, match=r"answers 'walk \d' with 'On foot.'"):
        smallforge.finetune(base, rows, task="fields", output_dir="a", max_steps=1)
    with pytest.raises(InputError, match=r"tokenizer cannot write .*'\{'"):
        smallforge.finetune(pretrained("t5"), trips(40), task="fields", output_dir="b", max_steps=1)
