"""What would make the model better, as far as the run's own curves can tell."""

from statistics import fmean

from smallforge.config.settings import Settings
from smallforge.data.languages import script_of
from smallforge.runs.log import LogRow
from smallforge.tasks.task import Task
from smallforge.training.optim.schedule import warmup_steps

_WORSE = 0.005
"""Nats by which the last evaluation has to miss the best one to count as worse."""
_MEMORISING = 0.2
"""The share of the validation loss by which the training loss lies below it."""
_LEVEL = 0.003
"""The least share by which the second half of a run has to lower the validation loss."""
_LITTLE_DATA = 1_000_000
"""Tokens."""
_MOSTLY_RIGHT = 0.9
"""From this exact match on, the data was enough to learn the task without a base."""
_USEFUL_CHRF = 30
"""A rule of thumb. Unrelated text in the right language already scores 15 to 20."""
_DENSE_SCRIPTS = ("Hans", "Hant", "Hani", "Jpan", "Kore", "Hang")
"""A character is a syllable or a word in these, so matching runs of them are rarer."""
_LITTLE_NEEDS_A_BASE = "With so little data, a pretrained base would serve better: see finetune."


def advise(rows: list[LogRow], resume_command: str, settings: Settings, task: Task) -> list[str]:
    scored = [row for row in rows if row.get("val_loss") is not None]
    if not scored:
        return []
    last, from_base = scored[-1], bool(settings.base.path)
    if last.get("best") and last.get("val_exact_match") == 1:
        return ["Every validation answer is right. Harder or more rows would show where it fails."]
    advice, lacks_data = _from_curves(rows, scored, resume_command, settings)
    if warning := _against_useless_translations(last, settings):
        return [warning, advice]
    has_learnt = (last.get("val_exact_match") or 0) >= _MOSTLY_RIGHT
    if from_base or has_learnt or last["tokens"] / last["epoch"] >= _LITTLE_DATA:
        return [advice]
    if task.advice_on_few_rows:  # however the curves look
        return [advice, task.advice_on_few_rows]
    return [advice, _LITTLE_NEEDS_A_BASE] if lacks_data else [advice]


def _against_useless_translations(last: LogRow, settings: Settings) -> str | None:
    chrf, data = last.get("val_chrf"), settings.data
    if chrf is None or not data.target_lang:
        return None
    least = _USEFUL_CHRF / (2 if script_of(data.target_lang) in _DENSE_SCRIPTS else 1)
    if chrf >= least:
        return None
    other = "a base that knows both languages" if settings.base.path else "a pretrained translator"
    return (
        f"This translator is of no use yet: its validation chrF is {chrf:.1f}, and below "
        f"{least:.0f} little of the meaning comes through. The remedies are to finetune {other}, "
        "to add pairs, or to back-translate text in the target language and add that."
    )


def _from_curves(
    rows: list[LogRow], scored: list[LogRow], resume_command: str, settings: Settings
) -> tuple[str, bool]:
    """The advice, and whether it is data that the run lacks."""
    last, best = scored[-1], min(scored, key=lambda row: row["val_loss"])
    has_risen = last["val_loss"] > best["val_loss"] + _WORSE
    if not has_risen and (warning := _against_a_long_warmup(last["step"], settings)):
        return warning, False
    if not scored[0]["step"] and (warning := _against_the_base(scored, last)):
        return warning, False
    epochs, halfway = last["epoch"], [row for row in scored if 0 < 2 * row["step"] <= last["step"]]
    only_data = "More data would help, and more minutes would not."
    if epochs > 1 and has_risen:
        advice = f"The validation loss was lowest at step {best['step']:,}, and then rose. "
        advice += only_data
    elif has_risen:
        return (
            f"The validation loss was lowest at step {best['step']:,}, and then rose before any "
            "data was seen twice. Try a lower --lr, and check that the validation data is like the "
            "rest."
        ), False
    elif epochs > 2 and _gap(rows, last) > _MEMORISING:
        advice = (
            f"After {epochs:,.0f} epochs the model has begun to learn its data by heart. "
            "More data would help more than more minutes."
        )
    elif halfway and last["val_loss"] > (1 - _LEVEL) * halfway[-1]["val_loss"]:
        advice = f"The validation loss has levelled off. {only_data}"
        if epochs <= 1:
            return (
                "The validation loss has levelled off. Try a larger model, or another --lr.",
                False,
            )
    else:
        longer = f"{resume_command} --max-minutes N, or a longer new run"
        return f"More minutes would help: {longer}.", False
    return advice, True


def _against_a_long_warmup(steps: int, settings: Settings) -> str | None:
    """While the learning rate is still low, a level curve says nothing of the model or the data."""
    warmup = warmup_steps(settings.optimizer, steps)
    if 2 * warmup <= steps or settings.optimizer.warmup_steps != warmup:
        return None
    if steps < warmup:
        found = f"The run ended after {steps:,} of its {warmup:,} warm-up steps, "
        found += f"at {steps / warmup:.0%} of its learning rate."
    else:
        found = f"The warm-up took {warmup:,} of the run's {steps:,} steps."
    return f"{found} Train longer, or shorten it with --set optimizer.warmup_steps={steps // 10}."


def _against_the_base(scored: list[LogRow], last: LogRow) -> str | None:
    """A warning if the run ends worse than its base, or never beat it."""
    base = scored[0]
    kept = next((row for row in reversed(scored) if row.get("best")), base)
    if last is base or (
        kept is not base and (kept is last or last["val_loss"] <= base["val_loss"])
    ):
        return None
    losses = f"the validation loss went from {base['val_loss']:.3f} to {last['val_loss']:.3f}"
    outcome = "worse" if last["val_loss"] > base["val_loss"] else "no better"
    weights = "are still the base's" if kept is base else f"are those of step {kept['step']:,}"
    if last["epoch"] > 2:
        remedy = f"It made {last['epoch']:,.0f} epochs. Try --epochs 1, a lower --lr, or more data."
    else:
        remedy = "Try a fifth of the --lr, and check that the validation data is like the rest."
    return f"Fine-tuning made the model {outcome}: {losses}. The best weights {weights}. {remedy}"


def _gap(rows: list[LogRow], last: LogRow) -> float:
    trained = [row for row in rows if row.get("loss") is not None]
    late = [row["loss"] for row in trained if row["step"] >= 0.9 * trained[-1]["step"]]
    # The training loss is the network's alone, as `network_loss` is. But that is measured on a part
    # of the training text, and is too low if the text repeats itself. The blend's loss bounds it.
    val_loss = max(last.get("network_loss") or 0, last["val_loss"])
    return 1 - fmean(late) / val_loss if late and val_loss else 0
