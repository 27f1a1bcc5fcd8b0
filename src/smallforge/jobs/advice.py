"""What would make the model better, as far as the run's own curves can tell."""

from statistics import fmean

from smallforge.runs.log import Row

_WORSE = 0.005
"""Nats by which the last evaluation has to miss the best one to count as worse."""
_MEMORISING = 0.2
"""The share of the held-out loss by which the training loss lies below it."""
_LEVEL = 0.003
"""The least share by which the second half of a run has to lower the held-out loss."""
_LITTLE_DATA = 1_000_000
"""Tokens."""


def advise(rows: list[Row], resume_command: str, *, from_base: bool) -> list[str]:
    scored = [row for row in rows if row.get("val_loss") is not None]
    if not scored:
        return []
    last, best = scored[-1], min(scored, key=lambda row: row["val_loss"])
    if not scored[0]["step"] and (warning := _against_the_base(scored, last)):
        return [warning]
    passes, halfway = last["epoch"], [row for row in scored if 0 < 2 * row["step"] <= last["step"]]
    only_data = "More data would help, and more minutes would not."
    if passes > 1 and last["val_loss"] > best["val_loss"] + _WORSE:
        advice = f"The validation loss was lowest at step {best['step']:,}, and rose. {only_data}"
    elif last["val_loss"] > best["val_loss"] + _WORSE:
        return [
            f"The validation loss was lowest at step {best['step']:,}, and rose before any data "
            "was seen twice. Try a lower --lr, and check that the validation data is like the rest."
        ]
    elif passes > 2 and _gap(rows, last) > _MEMORISING:
        advice = (
            f"After {passes:,.0f} passes the model has begun to learn its data by heart. "
            "More data would help more than more minutes."
        )
    elif halfway and last["val_loss"] > (1 - _LEVEL) * halfway[-1]["val_loss"]:
        advice = f"The validation loss has levelled off. {only_data}"
        if passes <= 1:
            return ["The validation loss has levelled off. Try a larger model, or another --lr."]
    else:
        return [f"More minutes would help: {resume_command} --max-minutes N, or a longer new run."]
    if from_base or last["tokens"] / passes >= _LITTLE_DATA:
        return [advice]
    return [advice, "With so little data, a pretrained base would serve better: see finetune."]


def _against_the_base(scored: list[Row], last: Row) -> str | None:
    """If the run ends worse than its base, or never beat it."""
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
        remedy = f"It made {last['epoch']:,.0f} passes. Try --epochs 1, a lower --lr, or more data."
    else:
        remedy = "Try a fifth of the --lr, and check that the validation data is like the rest."
    return f"Fine-tuning made the model {outcome}: {losses}. The best weights {weights}. {remedy}"


def _gap(rows: list[Row], last: Row) -> float:
    trained = [row for row in rows if row.get("loss") is not None]
    late = [row["loss"] for row in trained if row["step"] >= 0.9 * trained[-1]["step"]]
    held_out = last.get("network_loss") or last["val_loss"]
    return 1 - fmean(late) / held_out if late and held_out else 0
