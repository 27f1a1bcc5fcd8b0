"""What a run ends with: its score beside a baseline, a sample, its folder and the next command."""

from math import inf

from smallforge.jobs.result import Example, Overview, Result
from smallforge.system.console import counted, duration, megabytes, table
from smallforge.system.files import quoted

_LONGEST_TEXT = 240
_SAMPLE = "A sample, from the validation data:"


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
    from smallforge.publishing.report.headline import headline
    from smallforge.publishing.report.task_tables import EXACT_MATCH_NOTES, summary_tables

    if result.task_scores:
        scores, answers = summary_tables(result.task_scores)
        shown = _upright(answers) if overview.task == "fields" else table(answers)
        return ["\n".join([table(scores), *EXACT_MATCH_NOTES]), f"{_SAMPLE}\n{shown}"]
    best, baselines = overview.best, overview.baselines
    found = headline(overview.task, best, overview.last, overview.base, baselines)
    rows, notes = found.table
    losses = [each.get("val_loss", inf) for each in baselines.values()]
    if found.key == "val_loss" and any(best["val_loss"] >= loss for loss in losses):
        notes.insert(1, "The model does not beat the baseline, so it has learnt little so far.")
    return ["\n".join([table(rows), *notes])]


def _upright(rows: list[list[str]]) -> str:
    """A block for each of the first rows, where a table would be too wide."""
    names = [f"  {name}" for name in rows[0]]
    return "\n\n".join(table(list(map(list, zip(names, row, strict=True)))) for row in rows[1:4])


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
