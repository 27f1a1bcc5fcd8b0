"""The tables for labels and fields: each one's precision and recall, and what gets confused."""

from typing import Any

from smallforge.evaluation.task_scores import against_baseline
from smallforge.publishing.report.summaries import Table

_LONGEST_NAME, _LONGEST_TEXT = 48, 60
EXACT_MATCH_NOTES = (
    "Exact match is the share of rows that are wholly right. In brackets: 95% intervals.",
    "Macro F1 runs from 0 to 1, and counts a rare label or field as much as a common one.",
)


def detail_tables(scores: dict[str, Any], most_rows: int | None = None) -> list[Table]:
    """Empty for the scores of any other task. `most_rows` keeps only the lowest F1 scores."""
    tables = []
    for kind in ("label", "field"):
        if each := scores.get(f"per_{kind}"):
            ranked = sorted(each.items(), key=lambda pair: (pair[1]["f1"], -pair[1]["support"]))
            rows = [
                [_cut(name, _LONGEST_NAME)]
                + [f"{found[key]:.3f}" for key in ("precision", "recall", "f1")]
                + [f"{found['support']:,}"]
                for name, found in ranked[:most_rows]
            ]
            note = "The lowest F1 comes first."
            if len(rows) < len(each):
                note = f"The {len(rows)} lowest of {len(each):,}. The report and --json have all."
            tables.append(([[kind, "precision", "recall", "F1", "support"], *rows], [note]))
    if confusions := scores.get("confusions"):
        rows = [
            [*(_cut(c[key], _LONGEST_NAME) for key in ("reference", "prediction")), str(c["count"])]
            for c in confusions
        ]
        tables.append(([["expected", "predicted instead", "times"], *rows], []))
    return tables


def baseline_rows(scores: dict[str, Any]) -> dict[str, Any]:
    """The baseline's scores under flat names, for the table of scores."""
    baseline = scores.get("baseline") or {}
    keys = ("exact_match", "exact_match_interval", "macro_f1")
    return {f"baseline {key}": baseline[key] for key in keys if key in baseline}


def baseline_notes(scores: dict[str, Any]) -> list[str]:
    if not scores.get("baseline"):
        return []
    named = f"The baseline is {scores['baseline']['name']}, fitted on the run's training data."
    return [named, *filter(None, [against_baseline(scores)])]


def summary_tables(scores: dict[str, Any]) -> list[list[list[str]]]:
    """What `finetune` ends with: the score beside the baseline's, and a few answers."""

    def line(name: str, found: dict[str, Any]) -> list[str]:
        low, high = found["exact_match_interval"]
        exact = f"{found['exact_match']:.3f} ({low:.3f} to {high:.3f})"
        return [name, exact, f"{found['macro_f1']:.3f}"]

    compared = [[f"on {scores['rows']:,} validation rows", "exact match", "macro F1"]]
    compared.append(line("this model", scores))
    if baseline := scores.get("baseline"):
        compared.append(line(baseline["name"], baseline))
    answers = [["text", "prediction", "confidence", "expected"]]
    # Fields are shown one below the other, and can only be checked against the whole text.
    longest = _LONGEST_TEXT * (4 if "per_field" in scores else 1)
    for row in scores["examples"]:
        sure = "-" if row.get("confidence") is None else f"{row['confidence']:.2f}"
        expected = "the same" if row["exact_match"] else _cut(row["reference"], 2 * longest)
        answers.append(
            [
                _cut(row["prompt"], longest),
                _cut(row["text"], 2 * longest),
                sure,
                expected,
            ]
        )
    return [compared, answers]


def _cut(text: str, longest: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= longest else line[: longest - 1] + "…"
