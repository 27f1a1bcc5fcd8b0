import pytest

from smallforge.config.layering import resolve
from smallforge.models.specs import Transformers
from smallforge.planning.facts import Facts, Hardware
from smallforge.planning.rules import finetuning
from smallforge.tasks.registry import task_named

TWO_CORES, SLOW_LAPTOP, H100 = Hardware(native_bf16=True), Hardware(), Hardware("cuda")
BUDGET = {"lora": True, "max_minutes": 10}


@pytest.mark.parametrize(
    ("computer", "options", "width", "steps", "expected"),
    [
        (TWO_CORES, BUDGET, 576, 100, ("bf16", 16, 2e-3)),
        (SLOW_LAPTOP, BUDGET, 576, 1200, ("auto", 16, 1e-3)),
        (H100, BUDGET, 3072, 300, ("auto", 16, 1e-3)),
        (H100, BUDGET, 3072, 10**5, ("auto", 16, 5e-4)),
        (H100, BUDGET | {"set": {"lora.rank": 8}}, 576, 100, ("auto", 8, 1e-3)),
        (H100, BUDGET | {"lr": 0.1}, 576, 100, ("auto", 16, 0.1)),
        (TWO_CORES, {"lora": True}, 576, 100, ("auto", 8, None)),
        (TWO_CORES, {"max_minutes": 10}, 576, 100, ("bf16", 8, None)),
    ],
)
def test_a_budget_sets_the_precision_rank_and_rate(computer, options, width, steps, expected):
    request = resolve(options)
    facts = Facts(
        corpus=None, task=task_named("conversations"), spec=Transformers({}), hardware=computer
    )
    draft = finetuning.prepare_budget(request, facts)
    draft = finetuning.choose_adapter_learning_rate(draft, facts, width, steps)
    rate = draft.values_from().get("optimizer.lr")
    assert (draft.training.precision, draft.lora.rank, rate) == expected


@pytest.mark.parametrize(
    ("computer", "task", "options", "expected"),
    [
        (TWO_CORES, "conversations", {}, ("muon", 2e-3)),
        (TWO_CORES, "conversations", {"lr": 1e-3}, ("adamw", 1e-3)),
        (TWO_CORES, "conversations", {"set": {"optimizer.name": "adamw"}}, ("adamw", 2e-3)),
        (TWO_CORES, "preferences", {}, ("adamw", 6e-4)),
        (H100, "conversations", {}, ("adamw", 2e-3)),
    ],
)
def test_a_budget_chooses_how_adapters_are_updated(computer, task, options, expected):
    facts = Facts(None, task_named(task), Transformers({}), computer)
    draft = resolve(BUDGET | options).replace({"model.name": "transformers"}, "base")
    draft = finetuning.prepare_budget(draft.add("data", facts.task.defaults(draft, True)), facts)
    chosen = finetuning.choose_adapter_learning_rate(draft, facts, 576, 100).optimizer
    assert (chosen.adapters, chosen.lr) == expected


@pytest.mark.parametrize(
    ("steps", "given", "rows"),
    [(40, None, 4), (400, None, 8), (1500, None, 16), (10**6, None, 32), (40, 8, 8)],
)
def test_the_batch_follows_the_steps_that_a_budget_buys(steps, given, rows):
    draft = resolve({"max_minutes": 10, "batch_size": given}).add(
        "data", {"training.batch_size": 8}
    )
    facts = Facts(None, None, Transformers({}), Hardware())
    assert finetuning.choose_batch(draft, facts, steps).training.batch_size == rows
