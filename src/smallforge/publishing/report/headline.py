"""The score that matters for a run beside its baselines, for the terminal and the report."""

from typing import NamedTuple

from smallforge.evaluation.tallies import share_intervals
from smallforge.evaluation.task_scores import against_baseline, kept_validation
from smallforge.jobs.advice import advise
from smallforge.jobs.overview import kept_baselines
from smallforge.publishing.report.summaries import Table
from smallforge.publishing.report.task_tables import EXACT_MATCH_NOTES, summary_tables
from smallforge.runs.folder import RunFolder
from smallforge.runs.log import LogRow, read_rows
from smallforge.system.console import counted
from smallforge.system.errors import InputError
from smallforge.system.files import quoted
from smallforge.tasks.encoder import EncoderTask
from smallforge.tasks.registry import task_named

_MODEL, _BASE = "this model", "the base, before training"
_NAMES = {
    "val_loss": "loss",
    "val_chrf": "chrF",
    "val_exact_match": "exact match",
    "val_preference_accuracy": "preference accuracy",
}


class Headline(NamedTuple):
    table: Table
    key: str
    """The key in the log of the score that leads."""
    own: LogRow
    rivals: dict[str, LogRow]

    def verdict(self) -> str | None:
        """Sets the model against the strongest of its rivals. None if it has none."""
        key, own = self.key, self.own[self.key]
        sign, form = -1 if key == "val_loss" else 1, ".1f" if key == "val_chrf" else ".3f"
        found = {name: row[key] for name, row in self.rivals.items() if row.get(key) is not None}
        if not found:
            return None
        name = max(found, key=lambda name: sign * found[name])
        said = f"its {_NAMES[key]} is {own:{form}}, against {found[name]:{form}} for {name}"
        if sign * own <= sign * found[name]:
            return f"The model does not beat the baseline: {said}."
        if (interval := share_intervals(self.own).get(key)) and interval[0] <= found[name]:
            return f"The model is ahead of the baseline, but that could be chance: {said}."
        return f"The model beats the baseline: {said}."


def headline(
    task: str, best: LogRow, last: LogRow, base: LogRow | None, baselines: dict[str, LogRow]
) -> Headline:
    """`best`, `last` and `base` are evaluations in the log. Old logs may lack `val_rows`."""
    rivals = {_BASE: base or {}, **baselines}
    if "val_preference_accuracy" in best and "val_rows" in best:
        return _preferences(best)
    if task == "translation" and "val_chrf" in last and "val_rows" in last:
        return _translations(best, last, rivals)
    if "val_exact_match" in best and "val_rows" in best:
        return _answers(best, rivals)
    return _losses("answers" if task == "chat" else "data", best, rivals)


def stored_headline(folder: RunFolder) -> tuple[str, Table] | None:
    """The verdict and its table, from the run's files alone. None before any finite evaluation."""
    log, record = read_rows(folder.log_file), folder.read_record()
    rows, task = [row for row in log if row.get("val_loss") is not None], task_named(record.kind)
    if not rows:
        return None
    best = next((row for row in reversed(rows) if row.get("best")), rows[-1])
    base = None if rows[0]["step"] or isinstance(task, EncoderTask) else rows[0]
    try:
        if scores := kept_validation(folder):
            table = summary_tables(scores)[0], list(EXACT_MATCH_NOTES)
            verdict = against_baseline(scores, even_if_better=True)
        else:
            found = headline(task.public_name, best, rows[-1], base, kept_baselines(folder))
            table, verdict = found.table, found.verdict()
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InputError(
            f"The scores in {folder.path / 'scores'} or {folder.log_file} are damaged. "
            "Restore them from a copy."
        ) from None
    if folder.final.is_file() or record.checkpoint_dropped:  # The advice is for a finished run.
        table[1].extend(advise(log, folder.resume_command, folder.read_settings(), task))
    unknown = f"The run has stored no baseline. To see one: smallforge eval {quoted(folder.path)}"
    return verdict or unknown, table


def _compared(
    title: str, columns: dict[str, str], form: str, own: LogRow, rivals: dict[str, LogRow]
) -> list[list[str]]:
    """A row for the model, and one for each baseline that has these scores."""
    return [[title, *columns.values()]] + [
        [name, *(format(scores[key], form) for key in columns)]
        for name, scores in {_MODEL: own, **rivals}.items()
        if all(scores.get(key) is not None for key in columns)
    ]


def _losses(what: str, best: LogRow, rivals: dict[str, LogRow]) -> Headline:
    rows = _compared(f"on the validation {what}", {"val_loss": "loss"}, "", best, rivals)
    has_bits = bool(best.get("val_bpb") and best["val_loss"])
    for row in rows[1:]:  # all are scored on the same bytes, so the two are in proportion
        loss = float(row[1])
        bits = [loss * best["val_bpb"] / best["val_loss"]] if has_bits else []
        row[1:] = [f"{value:.3f}" for value in (*bits, loss)]
    rows[0][1:1] = ["bits per byte"] * has_bits
    notes = ["Lower is better."]
    if has_bits:
        notes = ["Lower is better. Unlike loss, bits per byte can be compared across tokenizers."]
    notes += [
        f"The loss on {key.removeprefix('val_loss/')} is {value:.3f}."
        for key, value in best.items()
        if key.startswith("val_loss/") and value is not None
    ]
    return Headline((rows, notes), "val_loss", best, rivals)


def _answers(best: LogRow, rivals: dict[str, LogRow]) -> Headline:
    title = f"on {counted(best['val_rows'], 'validation row')}"
    rows = _compared(title, {"val_exact_match": "exact match"}, ".3f", best, rivals)
    notes = ["Exact match is the share of answers that equal the expected one."]
    return Headline((rows, notes), "val_exact_match", best, rivals)


def _translations(best: LogRow, last: LogRow, rivals: dict[str, LogRow]) -> Headline:
    own, base = best if "val_chrf" in best else last, rivals[_BASE]
    title = f"on {counted(own['val_rows'], 'validation sentence')}"
    rows = _compared(title, {"val_chrf": "chrF", "val_bleu": "BLEU"}, ".1f", own, rivals)
    notes = [
        "Both measure likeness to the expected translation, from 0 to 100. Higher is better.",
        "These translations are greedy. eval uses beam search, which tends to score higher.",
    ]
    if own is not best:
        notes.append("These are the scores of the last weights. eval scores the best ones.")
    if base and "val_chrf" not in base:
        before, after = base["val_loss"], best["val_loss"]
        notes.append(f"Training took the base's validation loss from {before:.3f} to {after:.3f}.")
    return Headline((rows, notes), "val_chrf", own, rivals)


def _preferences(best: LogRow) -> Headline:
    key, by_length = "val_preference_accuracy", "val_longer_answer_accuracy"
    intervals, longer = share_intervals(best), "always the longer answer"
    rows = [[f"on {counted(best['val_rows'], 'validation pair')}", "preference accuracy"]]
    for name, each in {_MODEL: key, longer: by_length}.items():
        low, high = intervals[each]
        rows.append([name, f"{best[each]:.3f} ({low:.3f} to {high:.3f})"])
    notes = [
        "This is the share of pairs in which training favoured the chosen answer.",
        "Chance is 0.5. In brackets: 95% intervals.",
    ]
    rivals = {longer: {key: best[by_length]}, "guessing at random": {key: 0.5}}
    return Headline((rows, notes), key, best, rivals)
