"""Formats the scores of `eval` as tables, and stores them in the run for its report."""

import json
from pathlib import Path
from typing import Any

import xxhash

from smallforge.evaluation.tallies import LEVEL
from smallforge.evaluation.task_scores import VALIDATION_SCORES
from smallforge.jobs.overview import BASELINE_SCORES
from smallforge.publishing.report.summaries import Table
from smallforge.publishing.report.task_tables import baseline_notes, baseline_rows, detail_tables
from smallforge.runs.folder import RunFolder
from smallforge.runs.log import read_rows
from smallforge.runs.scored_text import overlap_warning
from smallforge.system.console import log
from smallforge.system.errors import InputError
from smallforge.system.files import read_json, write_json

LABELS = {"accuracy": "next tokens guessed"}
"""Clearer names for the keys that would mislead a reader."""
BASELINES = {
    "base": "the base, before training",
    "bigram": "guessing from the token before (bigrams)",
    "bzip2": "compressing the text with bzip2",
    "random": "guessing at random",
    "commonest_answer": "always the commonest answer",
    "other_answer": "giving another row's answer",
    "copying": "copying the source",
}
"""The simple methods whose scores have keys such as `bigram_loss`, each with its name in words."""
_VERDICT = ("verdict", "compared", "compared_by", "difference", "p_value")
_OUTCOMES = {"better": "is better than", "worse": "is worse than"}
_P_VALUE = (
    "p is how often chance alone would give so large a difference. "
    f"A verdict needs {LEVEL} or less."
)
_LONGEST_TEXT = 400


def score_table(scores: dict[str, Any], names: list[str]) -> Table:
    """A column for each model, with its 95% intervals."""
    columns = [_flat(each) for each in (scores, scores.get("against")) if each]
    rows = [
        [LABELS.get(key, key), *(_cell(column, key) for column in columns)]
        for key, value in columns[0].items()
        if isinstance(value, int | float | str) and key not in _VERDICT
    ]
    has_intervals = any(f"{key}_interval" in scores for key in columns[0] if key not in _VERDICT)
    notes = ["In brackets: 95% intervals."] * has_intervals
    notes += baseline_notes(scores)
    notes += [
        f"The rows that begin with {method}_ are the baseline: {name}."
        for method, name in BASELINES.items()
        if any(f"{method}_{key}" in scores for key in ("loss", "bpb", "chrf"))
    ]
    notes += [_verdict(scores, names)] * ("verdict" in scores)
    return [["score", *names], *rows], notes + [_P_VALUE] * ("p_value" in scores)


def _flat(scores: dict[str, Any]) -> dict[str, Any]:
    sources = {f"loss/{k}": v for k, v in (scores.get("loss_by_source") or {}).items()}
    return scores | sources | baseline_rows(scores)


def _cell(scores: dict[str, Any], key: str) -> str:
    value, bounds = scores.get(key), scores.get(f"{key}_interval")
    if not isinstance(value, float):
        return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
    shown = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4f}"
    return f"{shown} ({bounds[0]:.3f} to {bounds[1]:.3f})" if bounds else shown


def _verdict(scores: dict[str, Any], names: list[str]) -> str:
    if "verdict" not in scores:
        return ""
    if not scores["compared"]:
        return "inconclusive: no row fits both models whole. Raise --seq-len."
    outcome = _OUTCOMES.get(scores["verdict"], "is not clearly better or worse than")
    return (
        f"{scores['verdict']}: {names[0]} {outcome} {names[1]} by {scores['compared_by']}. "
        f"The difference is {_cell(scores, 'difference')}, with p = {scores['p_value']:.2g} on "
        f"{scores['compared']:,} paired rows or stretches of text."
    )


def answer_table(rows: list[dict[str, Any]], names: list[str]) -> list[list[str]]:
    """The prompt, the reference and what each model wrote."""
    lines = [
        [row["prompt"], row["reference"], *(e["text"] for e in (row, row.get("against")) if e)]
        for row in rows
    ]
    return [["prompt", "reference", *names], *(list(map(_shortened, line)) for line in lines)]


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"


def keep_scores(
    folder: RunFolder, names: list[str], data: list[str], scores: dict[str, Any]
) -> None:
    """Store scores for the report. Repeating an evaluation replaces its earlier scores."""
    question = [names, data, list(scores), *filter(None, [scores.get("answer_pattern")])]
    asked = xxhash.xxh64_hexdigest(json.dumps(question).encode())
    kept = {"models": names, "data": data, "step": _last_step(folder), "scores": scores}
    place = folder.path / "scores"
    try:
        if not place.is_symlink():
            write_json(place / f"{asked}.json", kept)
    except OSError as error:
        log.info("The scores were not kept for the report: %s.", error.strerror)


def kept_scores(folder: RunFolder) -> list[tuple[str, list[Table], list[list[str]]]]:
    """A title, the scores and a few answers, for each evaluation that was kept."""
    step, own = _last_step(folder), folder.path / VALIDATION_SCORES
    found = set(folder.path.glob("scores/*.json")) - {folder.path / BASELINE_SCORES}
    files = sorted(found, key=lambda file: (file != own, file))
    return [_kept(file, step, str(folder.path) if file == own else None) for file in files]


def _kept(file: Path, step: int, run: str | None) -> tuple[str, list[Table], list[list[str]]]:
    """`run` is given for the scores that training kept, which have no description around them."""
    kept = read_json(file)
    if run:
        kept = {"models": [run], "data": [], "step": step, "scores": kept}
    try:
        names, scores = kept["models"], kept["scores"]
        data = ", ".join(Path(name).name for name in kept["data"]) or "its validation data"
        rows, notes = score_table(scores, names)
        notes += filter(None, map(overlap_warning, (scores, scores.get("against"))))
        if kept["step"] != step:
            notes.append(f"Scored at step {kept['step']:,}. The run has gone on since.")
        details, shown = detail_tables(scores), scores.get("examples")
        if details and scores.get("failures"):
            shown = scores["failures"]
            details[-1][1].append("Below are a few of the rows that it got wrong.")
        answers = answer_table(shown, names) if shown else []
        return f"{names[0]} on {data}", [(rows, notes), *details], answers
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InputError(f"{file} is damaged. Remove it, and run eval again.") from None


def _last_step(folder: RunFolder) -> int:
    return max((row["step"] for row in read_rows(folder.log_file)), default=0)
