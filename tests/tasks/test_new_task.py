import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, assert_same_weights, log_of, train_until_crash, write_rows
from torch import nn

import smallforge
from smallforge.config.settings import Positive, Section
from smallforge.data.batching.batches import Batch
from smallforge.data.batching.sequences import Sequences
from smallforge.data.chat.format import ChatFormat
from smallforge.evaluation.answers import Answer
from smallforge.evaluation.loss import evaluating
from smallforge.evaluation.tallies import Measured, Tally
from smallforge.tasks.next_token import NextTokenLoss
from smallforge.tasks.registry import TASKS
from smallforge.tasks.task import Task, validation_batches
from smallforge.tasks.text import TextTask


class Unlearning(NextTokenLoss):
    def forward(self, *arguments):
        loss, sums, statistics = super().forward(*arguments)
        return -loss, sums, statistics


class Forget(TextTask):
    name, length = "forget", {"training.max_steps": 6}

    def claims(self, settings, corpus):
        return corpus.kind == "text"

    def defaults(self, settings, from_base):
        return {"output.save_every": 2}

    def objective(self, model, vocabulary, settings):
        return Unlearning(model, vocabulary.size, 0)

    def scores(self, val):
        return super().scores(val) | {"val_rows": len(val.examples)}


def test_a_class_and_a_line_in_the_registry_make_a_new_objective(text, monkeypatch):
    monkeypatch.setattr("smallforge.tasks.registry.TASKS", [Forget(), *TASKS])
    result = smallforge.train(text, output_dir="whole", eval_every=3, **TINY)
    assert result.history["step"] == [3, 6]
    assert result.history["val_loss"][1] > result.history["val_loss"][0]
    assert log_of("whole")[-1]["val_rows"] > 0
    train_until_crash(5, dataset=text, output_dir="broken", **TINY)
    smallforge.resume("broken")
    assert_same_weights("whole", "broken")
    monkeypatch.setattr("smallforge.tasks.registry.TASKS", TASKS)
    with pytest.raises(smallforge.InputError, match="task, forget"):
        smallforge.resume("whole")


ENCODER = """
from torch import nn

class Encoder(nn.Module):
    '''Every position sees the whole row, so it would cheat as a language model.'''

    def __init__(self, vocab_size):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)

    def forward(self, ids):
        states = self.embedding(ids)
        return self.head(states + states.mean(dim=1, keepdim=True))
"""
LABELS = ["no", "yes"]


class LabelledRows(Sequences):
    """The input is the prompt, and the one target is the number of its label."""

    def __init__(self, stored, seq_len, vocabulary):
        super().__init__(stored, seq_len, vocabulary.pad_id, None)
        self.decode = vocabulary.tokenizer.decode

    def collate(self, keys):
        rows = [self.example(key)[1:] for key in keys]
        labels = [[LABELS.index(self.decode(ids[answer][:-1].tolist()))] for ids, answer in rows]
        return Batch.of(
            np.stack([ids[: answer.argmax()] for ids, answer in rows]), np.array(labels)
        )

    def count_targets(self, keys):
        return len(keys)


class LabelLoss(nn.Module):
    def __init__(self, model, temperature=1.0):
        super().__init__()
        self.model, self.temperature = model, temperature

    def logits(self, inputs):
        return self.model(inputs).logits.mean(dim=1)[:, : len(LABELS)] / self.temperature

    def forward(self, batch, cache, detailed):
        loss = F.cross_entropy(self.logits(batch.inputs), batch.targets[:, 0], reduction="sum")
        return loss, {"loss": loss.detach()}, {}


class Classify(Task):
    """A task without next-token targets, which only `--task` chooses."""

    name, needs, unit, causal = "classify", "prompts with labels", "rows", False
    length, metrics = {"training.max_steps": 30}, ("accuracy",)

    class Options(Section):
        temperature: Positive = 1.0

    def accepts(self, settings, corpus):
        return corpus.kind == "conversations"

    def examples(self, corpus, side, settings):
        return LabelledRows(corpus.side(side), settings.training.seq_len, corpus.vocabulary)

    def show(self, batch, row, vocabulary):
        return f"⟦{LABELS[batch.targets[row, 0]]}⟧"

    def objective(self, model, vocabulary, settings):
        return LabelLoss(model, self.options(settings).temperature)

    def measure(self, val, batches, folder, *, by_row):
        batch = val.examples.collate(np.concatenate(batches))
        with evaluating(val.model, val.accelerator):
            logits = self.objective(val.model, val.vocabulary, val.settings).logits(batch.inputs)
        labels = batch.targets[:, 0]
        measured = Measured({"loss": F.cross_entropy(logits, labels).item()})
        return measured.add({"accuracy": Tally.mean_of(logits.argmax(dim=1) == labels)})

    def loss(self, val, batches):
        return self.measure(val, batches, None, by_row=False).scores["loss"]

    def scores(self, val):
        found = self.measure(val, validation_batches(val, None), None, by_row=False).scores
        return {"val_loss": found["loss"], "val_accuracy": found["accuracy"]}

    def predict(self, subject, settings, rows, decoding):
        chat = ChatFormat(subject.vocabulary.tokenizer)
        inputs = torch.tensor([chat.prompt(row.messages[:-1]) for row in rows])
        chosen = LabelLoss(subject.model).logits(inputs).argmax(dim=1)
        return [
            Answer(row.messages[0]["content"], row.messages[-1]["content"], LABELS[number])
            for row, number in zip(rows, chosen, strict=True)
        ]


@pytest.fixture
def classifier(monkeypatch):
    """The options of a run in which the letter of a prompt decides its label."""
    monkeypatch.setattr("smallforge.tasks.registry.TASKS", [*TASKS, Classify()])
    Path("encoder.py").write_text(ENCODER)
    rows = [
        {"prompt": f"{'ab'[n % 2] * 9} {n:03}", "completion": LABELS[n % 2]} for n in range(200)
    ]
    options = {"model": "encoder.py:Encoder", "tokenizer": "byte", "seq_len": 64, "device": "cpu"}
    return options | {"dataset": write_rows(Path("rows.jsonl"), rows), "task": "classify"}


def test_a_classifier_on_an_encoder_trains_resumes_and_is_scored(classifier):
    settings = {"task.temperature": 0.5, "evaluation.metric": "accuracy"}
    options = classifier | {"lr": 0.03, "save_every": 10}
    options["set"] = settings | {"evaluation.train_loss": True}
    result = smallforge.train(output_dir="whole", **options)
    last = log_of("whole")[-1]
    assert result.tokens == 3 * 160  # a label for each row of each epoch
    assert last["val_accuracy"] == 1 and last["train_loss"] < 0.1 and last["bpb"] is None
    train_until_crash(15, output_dir="broken", **options)
    smallforge.resume("broken", trust_code=True)
    assert_same_weights("whole", "broken")

    run = smallforge.load("whole", trust_code=True)
    scores = run.evaluate(answers=True, output="answers.jsonl")
    assert scores["accuracy"] == scores["exact_match"] == 1
    assert scores["loss"] == pytest.approx(result.val_loss, rel=1e-3)  # at the run's temperature
    assert result.val_loss > 0
    for row in map(json.loads, Path("answers.jsonl").read_text().splitlines()):
        assert row["text"] == {"a": "no", "b": "yes"}[row["prompt"][0]]


def test_a_task_owns_its_settings_and_its_preview(classifier):
    plan = smallforge.train(dry_run=True, **classifier).entries()
    assert plan["training.task"]["value"] == "classify"
    assert plan["task.temperature"] == {"value": 1.0, "source": "default"}
    assert "⟦yes⟧" in smallforge.train(preview=True, **classifier)
    with pytest.raises(smallforge.InputError, match=r"task\.temperature: .* greater than 0"):
        smallforge.train(dry_run=True, set=["task.temperature=0"], **classifier)
    with pytest.raises(smallforge.InputError, match=r"no setting task\.heat\. It has: temperature"):
        smallforge.train(dry_run=True, set=["task.heat=1"], **classifier)
