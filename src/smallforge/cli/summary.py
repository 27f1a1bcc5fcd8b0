"""What a run ends with: its score beside a baseline, a sample, its folder and the next command."""

from math import inf

from smallforge.jobs.result import Example, Overview, Result
from smallforge.runs.log import LogRow
from smallforge.system.console import counted, duration, megabytes, table
from smallforge.system.files import quoted

_LONGEST_TEXT = 240
_SAMPLE = "A sample, from the validation data:"
_MODEL, _BASE = "this model", "the base, before training"


def summary(result: Result, overview: Overview) -> str:
    parts = [
        f"Trained for {counted(result.steps, 'step')} in {duration(result.train_seconds)}, "
        "not counting evaluations.",
        *_scores(result, overview),
        _sample(overview),
        "\n".join(result.advice),
        _place(result, overview),
        _next_commands(result, overview),
    ]
    return "\n" + "\n\n".join(filter(None, parts))


def _scores(result: Result, overview: Overview) -> list[str]:
    if result.task_scores:
        from smallforge.publishing.report.task_tables import summary_tables

        scores, answers = summary_tables(result.task_scores)
        shown = _upright(answers) if overview.task == "fields" else table(answers)
        meaning = (
            "Exact match is the share of rows that are wholly right. In brackets: 95% intervals.\n"
            "Macro F1 runs from 0 to 1, and counts a rare label or field as much as a common one."
        )
        return [f"{table(scores)}\n{meaning}", f"{_SAMPLE}\n{shown}"]
    if "val_preference_accuracy" in overview.best:
        return [_preferences(overview.best)]
    if overview.task == "translation" and "val_chrf" in overview.last:
        return [_translations(overview)]
    return [_answers(overview) if "val_exact_match" in overview.best else _losses(overview)]


def _upright(rows: list[list[str]]) -> str:
    """A block for each of the first rows, where a table would be too wide."""
    names = [f"  {name}" for name in rows[0]]
    return "\n\n".join(table(list(map(list, zip(names, row, strict=True)))) for row in rows[1:4])


def _compared(
    title: str, columns: dict[str, str], form: str, own: LogRow, overview: Overview
) -> list[list[str]]:
    """A row for the model, and one for each baseline that has these scores."""
    entrants = {_MODEL: own, _BASE: overview.base or {}, **overview.baselines}
    return [[title, *columns.values()]] + [
        [name, *(format(scores[key], form) for key in columns)]
        for name, scores in entrants.items()
        if all(scores.get(key) is not None for key in columns)
    ]


def _losses(overview: Overview) -> str:
    best, what = overview.best, "answers" if overview.task == "chat" else "data"
    rows = _compared(f"on the validation {what}", {"val_loss": "loss"}, "", best, overview)
    has_bits = bool(best.get("val_bpb") and best["val_loss"])
    for row in rows[1:]:  # all are scored on the same bytes, so the two are in proportion
        loss = float(row[1])
        bits = [loss * best["val_bpb"] / best["val_loss"]] if has_bits else []
        row[1:] = [f"{value:.3f}" for value in (*bits, loss)]
    rows[0][1:1] = ["bits per byte"] * has_bits
    notes = ["Lower is better."]
    if has_bits:
        notes = ["Lower is better. Unlike loss, bits per byte can be compared across tokenizers."]
    if any(best["val_loss"] >= each.get("val_loss", inf) for each in overview.baselines.values()):
        notes.append("The model does not beat the baseline, so it has learnt little so far.")
    notes += [
        f"The loss on {key.removeprefix('val_loss/')} is {value:.3f}."
        for key, value in best.items()
        if key.startswith("val_loss/") and value is not None
    ]
    return "\n".join([table(rows), *notes])


def _answers(overview: Overview) -> str:
    title = f"on {counted(overview.best['val_rows'], 'validation row')}"
    rows = _compared(title, {"val_exact_match": "exact match"}, ".3f", overview.best, overview)
    return f"{table(rows)}\nExact match is the share of answers that equal the expected one."


def _translations(overview: Overview) -> str:
    own = overview.best if "val_chrf" in overview.best else overview.last
    title = f"on {counted(own['val_rows'], 'validation sentence')}"
    rows = _compared(title, {"val_chrf": "chrF", "val_bleu": "BLEU"}, ".1f", own, overview)
    notes = ["Both measure likeness to the expected translation, from 0 to 100. Higher is better."]
    notes.append(
        "These translations are greedy. eval uses beam search, which tends to score higher."
    )
    if own is not overview.best:
        notes.append("These are the scores of the last weights. eval scores the best ones.")
    if overview.base and "val_chrf" not in overview.base:
        before, after = overview.base["val_loss"], overview.best["val_loss"]
        notes.append(f"Training took the base's validation loss from {before:.3f} to {after:.3f}.")
    return "\n".join([table(rows), *notes])


def _preferences(best: LogRow) -> str:
    from smallforge.evaluation.tallies import share_intervals

    intervals = share_intervals(best)
    rows = [[f"on {counted(best['val_rows'], 'validation pair')}", "preference accuracy"]]
    for name, key in {
        _MODEL: "val_preference_accuracy",
        "always the longer answer": "val_longer_answer_accuracy",
    }.items():
        low, high = intervals[key]
        rows.append([name, f"{best[key]:.3f} ({low:.3f} to {high:.3f})"])
    return (
        f"{table(rows)}\nThis is the share of pairs in which training favoured the chosen answer.\n"
        "Chance is 0.5. In brackets: 95% intervals."
    )


def _sample(overview: Overview) -> str:
    if not overview.examples:
        return ""
    blocks = (_example(example, overview.task) for example in overview.examples)
    return f"{_SAMPLE}\n" + "\n\n".join(blocks)


def _example(example: Example, task: str) -> str:
    asked, wrote = {"text": ("given", "the model adds"), "translation": ("source", "model")}.get(
        task, ("prompt", "model")
    )
    lines = {asked: example.prompt, wrote: example.text, "expected": example.expected}
    return table(
        [[f"  {name}", one_line(text)] for name, text in lines.items() if text is not None]
    )


def one_line(text: str) -> str:
    """A line break is shown as a sign, so that no text can pass for a line of the summary."""
    line = " ↵ ".join(part.strip() for part in text.splitlines() if part.strip()) or "(nothing)"
    return line if len(line) <= _LONGEST_TEXT else line[: _LONGEST_TEXT - 1] + "…"


def _place(result: Result, overview: Overview) -> str:
    place = f"The model is in {result.run_dir} ({megabytes(result.disk_bytes)})."
    if 0 < (step := overview.best["step"]) < result.steps:
        return f"{place} Commands use its best weights, which are those of step {step:,}."
    return place


def _next_commands(result: Result, overview: Overview) -> str:
    use = {
        "text": 'generate RUN --prompt "Your text"',
        "chat": "chat RUN",
        "preferences": "chat RUN",
        "translation": "translate RUN --input your-text.txt",
    }.get(overview.task, "predict RUN --input your-rows.csv")
    if overview.task == "text" and result.val_bpb is None:  # it knows ids, and no text
        use = 'generate RUN --prompt "0 1 2"'
    answers = overview.task == "chat" and overview.has_one_right_answer
    commands = {"Try it": use, "Score it": "eval RUN" + " --answers" * answers}
    run = quoted(f"./{result.run_dir}" if result.run_dir.startswith("-") else result.run_dir)
    trust = " --trust-code" * overview.needs_trust
    return table(
        [
            [f"{why}:", f"smallforge {how.replace('RUN', run)}{trust}"]
            for why, how in commands.items()
        ]
    )
