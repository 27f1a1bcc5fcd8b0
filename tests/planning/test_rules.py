"""The rules of planning, on made-up data and made-up machines. Nothing here trains."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from smallforge.config.layering import resolve
from smallforge.data.stored import Corpus, Stored
from smallforge.data.tokenization.tokenizer import Tokenizer
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.models.specs import CustomClass, Transformers, spec_of
from smallforge.planning.facts import Facts, Hardware, Speed
from smallforge.planning.rules import defaults
from smallforge.planning.rules.budget import Budget
from smallforge.tasks.registry import task_named


class Computer(NamedTuple):
    hardware: Hardware
    flops: float
    overhead: float
    """Seconds that each layer of a step takes, however small."""


SLOW_LAPTOP = Computer(Hardware(), 1e10, 3e-3)
TWO_CORES = Computer(Hardware(native_bf16=True), 1.5e11, 1.5e-3)
T4 = Computer(Hardware("cuda"), 1.5e13, 1.5e-3)
H100 = Computer(Hardware("cuda"), 3e14, 1e-3)
COMPUTERS = [SLOW_LAPTOP, TWO_CORES, T4, H100]
VOCABULARY = 4096


def facts_of(request, tokens=10**7, hardware=TWO_CORES.hardware, kind="text", spec=None):
    train, val = (Stored("x", np.broadcast_to(np.uint16(1), n)) for n in (tokens, tokens // 20))
    corpus = Corpus(kind, Vocabulary(Tokenizer.of_ids(VOCABULARY)), train, val, "")
    return Facts(corpus, task_named(kind), spec or spec_of(request.model.name), hardware)


def speed_of(computer, facts, settings):
    shape, training = facts.spec.shape(settings), settings.training
    weights = 10 * shape.layers * shape.width**2 + VOCABULARY * shape.width
    tokens = training.batch_size * training.seq_len
    seconds = computer.overhead * (shape.layers + 1) + 6 * weights * tokens / computer.flops
    return Speed(seconds, tokens, 4 * weights)


def spend(computer, minutes, tokens, **options):
    request = resolve({"max_minutes": minutes, **options})
    facts = facts_of(request, tokens, computer.hardware)
    budget = Budget(facts, lambda trial: speed_of(computer, facts, trial), lambda: 60 * minutes)
    spent = budget.spend(defaults.choose_lengths(request, facts))
    return spent, facts.spec.shape(spent.draft), speed_of(computer, facts, spent.draft)


@pytest.mark.parametrize(
    ("computer", "minutes", "tokens", "widths", "precision"),
    [
        (SLOW_LAPTOP, 0.2, 10**6, (32, 64), "auto"),
        (SLOW_LAPTOP, 10, 10**7, (64, 128), "auto"),
        (TWO_CORES, 20, 10**7, (128, 256), "bf16"),
        (T4, 60, 10**9, (256, 768), "auto"),
        (H100, 60, 10**5, (32, 256), "auto"),
        (H100, 240, 10**10, (768, 2048), "auto"),
    ],
)
def test_a_budget_buys_a_model_that_suits_the_machine_and_the_data(
    computer, minutes, tokens, widths, precision
):
    spent, shape, _ = spend(computer, minutes, tokens)
    assert widths[0] <= shape.width <= widths[1]
    assert spent.draft.training.precision == precision
    assert (spent.draft.model.size, spent.draft.source("model.width")) == (None, "budget")


@given(st.sampled_from(COMPUTERS), st.floats(0.2, 500), st.integers(4, 10))
def test_the_steps_fill_the_time_and_more_time_never_shrinks_the_model(computer, minutes, power):
    spent, shape, speed = spend(computer, minutes, 10**power)
    needed = spent.steps * speed.step_seconds + spent.closing_seconds
    assert 0.9 < needed / (60 * minutes) <= 1.01
    larger = spend(computer, 4 * minutes, 10**power)[1]
    assert larger.layers * larger.width**2 >= shape.layers * shape.width**2


@pytest.mark.parametrize("computer", COMPUTERS)
@pytest.mark.parametrize(
    "options",
    [
        {"size": "small"},
        {"batch_size": 3, "seq_len": 40, "bf16": True},
        {"set": {"model.layers": 3, "model.ngram_order": 0}, "eval_every": 7},
        {"set": {"model.feed_forward": 96}, "save_every": 0},
        {"recipe": "ripple"},
    ],
)
def test_a_budget_changes_nothing_that_was_asked_for(computer, options):
    asked = resolve({"max_minutes": 30, **options})
    draft = spend(computer, 30, 10**8, **options)[0].draft
    assert draft.values_from("given", "recipe") == asked.values_from()


def test_a_nearer_limit_holds_under_a_budget():
    assert spend(H100, 60, 10**8, max_steps=50)[0].steps == 50


@pytest.mark.parametrize("name", ["gpt", "cozet", "ripple", "tmt", "lumia"])
def test_the_heads_of_a_planned_model_follow_its_width(name):
    shape = spend(H100, 240, 10**10, model=name)[1]
    assert shape.head_size == 64


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("text", {}, {"training.max_steps": 1000, "training.seq_len": 128}),
        ("text", {"epochs": 2}, {"training.max_steps": None}),
        ("text", {"model": "lumia"}, {"training.seq_len": 128}),
        ("text", {"model": "lumia", "size": "base"}, {"training.seq_len": 2048}),
        ("conversations", {}, {"training.epochs": 3, "training.seq_len": 512}),
        ("conversations", {"model": "lumia"}, {"training.seq_len": 2048}),
        ("conversations", {"model": "mine.py:Net"}, {"training.seq_len": 128}),
        ("pairs", {"model": "translator"}, {"model.size": "small", "training.batch_tokens": 1536}),
        ("pairs", {"model": "translator", "batch_size": 8}, {"training.batch_tokens": None}),
        ("pairs", {"model": "mine.py:Net"}, {"model.size": None, "model.dropout": None}),
    ],
)
def test_the_task_and_the_model_set_the_lengths(kind, options, expected):
    request = resolve(options)
    chosen = defaults.choose_lengths(request, facts_of(request, kind=kind)).flat()
    assert {key: chosen.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("options", "spec", "width", "how", "name", "rate", "source"),
    [
        ({}, None, 64, {}, "muon", 0.015, "default"),
        ({}, None, 1024, {}, "muon", 0.0019, "default"),
        ({"optimizer": "adamw"}, None, 64, {}, "adamw", 0.005, "default"),
        ({}, CustomClass("mine.py:Net"), 64, {}, "muon", 0.005, "default"),
        ({}, None, 64, {"from_base": True}, "muon", 0.005, "base"),
        ({"lora": True}, None, 64, {"from_base": True}, "adamw", 0.005, "base"),
        ({}, Transformers({}), 768, {"from_base": True}, "adamw", 5e-5, "base"),
        ({"qlora": True}, Transformers({}), 768, {"from_base": True}, "adamw", 5e-4, "base"),
        ({"lr": 0.1}, None, 64, {"crowding": 16}, "muon", 0.1, "given"),
        ({"recipe": "cozet"}, None, 64, {"crowding": 16}, "adamw", 3e-4, "recipe"),
        ({}, None, 64, {"crowding": 16}, "muon", 0.00047, "budget"),
    ],
)
def test_the_rate_follows_the_width_and_the_origin(options, spec, width, how, name, rate, source):
    chosen = defaults.choose_optimizer(resolve(options), spec or spec_of("gpt"), width, **how)
    assert (chosen.optimizer.name, chosen.optimizer.lr) == (name, rate)
    assert chosen.source("optimizer.lr") == source


@pytest.mark.parametrize(
    ("passes", "steps_per_pass", "decay"), [(1, 3000, 0.1), (20, 500, 0.3), (500, 10, 5)]
)
def test_many_passes_raise_the_weight_decay(passes, steps_per_pass, decay):
    chosen = defaults.choose_decay(resolve({"lr": 0.01}), passes, steps_per_pass)
    assert chosen.optimizer.weight_decay == decay


@pytest.mark.parametrize("kind", ["text", "conversations"])
@pytest.mark.parametrize(
    ("options", "rate", "decay"),
    [({}, 0.015, 1.0), ({"set": {"optimizer.weight_decay": 0.1}}, 0.00047, 0.1)],
)
def test_the_rate_falls_with_the_passes_only_if_the_decay_cannot_rise(kind, options, rate, decay):
    request = resolve({"max_minutes": 5, **options})
    chosen = defaults.choose_for_epochs(request, facts_of(request, kind=kind), 64, 64, 100)
    assert (chosen.optimizer.lr, chosen.optimizer.weight_decay) == (rate, decay)


@pytest.mark.parametrize(
    ("computer", "minutes", "tokens", "options", "expected"),
    [
        (TWO_CORES, 3, 10**7, {}, (5, 4096, 512)),
        (TWO_CORES, 3, 10**7, {"seq_len": 50}, (5, 50, 512)),
        (TWO_CORES, 3, 10**7, {"set": {"model.count_order": 0}}, (0, 4096, 512)),
        (TWO_CORES, 3, 10**7, {"set": {"model.ngram_order": 0}}, (0, 0, 512)),
        (TWO_CORES, 3, 10**7, {"ngram_model": False}, (0, 0, 512)),
        (H100, 240, 10**10, {}, (0, 0, None)),
        (H100, 240, 10**10, {"ngram_model": True}, (5, 4096, None)),
    ],
)
def test_counts_and_sampling_are_for_small_models(computer, minutes, tokens, options, expected):
    spent, shape, _ = spend(computer, minutes, tokens, **options)
    assert (shape.count_order, shape.recall, spent.draft.training.sampled_tokens) == expected
    assert shape.count_rows * 8 < 14e6


@pytest.mark.parametrize(
    ("computer", "options", "expected"),
    [
        (TWO_CORES, {}, ("counts", 0.35, True, None)),
        (TWO_CORES, {"ngram_model": False}, ("counts", 0.35, True, 2048)),
        (TWO_CORES, {"ngram_model": False, "seq_len": 64}, ("counts", 0.35, True, None)),
        (TWO_CORES, {"model": "llama", "ngram_model": False}, ("counts", 0.35, None, None)),
        (TWO_CORES, {"set": {"training.embedding_init": "random"}}, ("random", 1, True, None)),
        (TWO_CORES, {"model": "cozet"}, ("random", 1, None, None)),
        (TWO_CORES, {"size": "tiny"}, ("random", 1, None, None)),
        (T4, {}, ("random", 1, None, None)),
    ],
)
def test_a_network_whose_shape_is_chosen_gets_what_helps_a_short_run(computer, options, expected):
    draft = spend(computer, 3, 10**7, **options)[0].draft
    own = map(draft.model.options.get, ("attention_gate", "read_length"))
    assert (draft.training.embedding_init, draft.optimizer.embedding_lr_ratio, *own) == expected


def test_a_request_cannot_be_changed():
    request = resolve({"lr": 0.1})
    fuller = request.add("data", {"optimizer.lr": 0.2, "training.seed": 5})
    assert (fuller.optimizer.lr, fuller.training.seed, request.training.seed) == (0.1, 5, 0)
    with pytest.raises(ValidationError, match="frozen"):
        request.optimizer.lr = 0.2
