"""The scores that labels and fields share: precision and recall, confusions and a baseline."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from smallforge.data.rows.labelled import Labelled
from smallforge.evaluation.tallies import Measured, Tally, judge
from smallforge.runs.folder import RunFolder
from smallforge.system.files import read_json, write_json

if TYPE_CHECKING:
    from smallforge.evaluation.answers import Answer

NOTHING = "(none)"
VALIDATION_SCORES = "scores/validation.json"
_CONFUSIONS, _SHOWN = 10, 5


class Baseline(NamedTuple):
    """A simple method's answers to the texts that a model is scored on."""

    name: str
    answers: list[str]


class Scoring(NamedTuple):
    """How a task scores its answers, whichever kind of model gave them."""

    measure: Callable[[Sequence["Answer"]], Measured]
    baseline: Callable[[Sequence[Labelled], Sequence[str], float | None], Baseline]
    """Takes the training rows, the texts to answer, and the minutes of any time budget."""


def measure_counts(
    answers: Sequence["Answer"],
    key: str,
    right: Counter[str],
    predicted: Counter[str],
    support: Counter[str],
    confusions: Counter[tuple[str, str]],
) -> Measured:
    """The counters are by label or field. `confusions` pairs the expected with the predicted."""
    table = {
        name: {
            "precision": right[name] / max(predicted[name], 1),
            "recall": right[name] / max(support[name], 1),
            "f1": 2 * right[name] / (predicted[name] + support[name]),
            "support": support[name],
        }
        for name in sorted(support + predicted)
    }
    measured = Measured({"rows": len(answers)})
    measured.add({"exact_match": Tally.mean_of([answer.is_right() for answer in answers])})
    measured.scores["macro_f1"] = fmean(row["f1"] for row in table.values()) if table else 1.0
    if confidences := [each.confidence for each in answers if each.confidence is not None]:
        measured.scores["mean_confidence"] = fmean(confidences)
    commonest = [
        {"reference": reference, "prediction": prediction, "count": count}
        for (reference, prediction), count in confusions.most_common(_CONFUSIONS)
    ]
    measured.scores |= {key: table, "confusions": commonest}
    return measured


def measure_answers(
    scoring: Scoring, answers: Sequence["Answer"], baseline: Baseline | None
) -> Measured:
    """The model's scores, and those of the baseline on the same rows with a paired test."""
    measured = scoring.measure(answers)
    if baseline:
        pairs = zip(answers, baseline.answers, strict=True)
        simple = scoring.measure([answer._replace(text=text) for answer, text in pairs])
        test = judge(measured.tallies["exact_match"], simple.tallies["exact_match"])
        shared = ("exact_match", "exact_match_interval", "macro_f1")
        measured.scores["baseline"] = {
            "name": baseline.name,
            **{name: simple.scores[name] for name in shared},
            "model_verdict": test["verdict"],
        }
    return measured


def summarise_answers(
    scoring: Scoring, answers: Sequence["Answer"], baseline: Baseline | None
) -> dict[str, Any]:
    """The scores, with a few answers and a few wrong ones, in the shape that `eval` gives them."""
    rows = [
        {"prompt": a.prompt, "reference": a.reference, "text": a.text}
        | {"confidence": a.confidence, "exact_match": a.is_right()}
        for a in answers
    ]
    wrong = [row for row in rows if not row["exact_match"]]
    shown = {"failures": _spread(wrong), "examples": _spread(rows)}
    return measure_answers(scoring, answers, baseline).scores | shown


def _spread(rows: list[Any]) -> list[Any]:
    return rows[:: max(-(-len(rows) // _SHOWN), 1)]


def against_baseline(scores: dict[str, Any], *, even_if_better: bool = False) -> str | None:
    """A sentence for the user. By default there is none if the model is clearly the better."""
    if not (baseline := scores.get("baseline")):
        return None
    found = (
        f"{scores['exact_match']:.3f} against {baseline['exact_match']:.3f} for "
        f"{baseline['name']}, on {scores['rows']:,} rows"
    )
    if baseline["model_verdict"] == "better":
        return f"The model beats the baseline: {found}." if even_if_better else None
    if scores["exact_match"] == baseline["exact_match"]:
        return f"The model does not beat the baseline, but ties with it: {found}."
    if scores["exact_match"] < baseline["exact_match"]:
        unsure = " That gap could be chance, so more rows may show otherwise."
        is_open = baseline["model_verdict"] == "inconclusive"
        return f"The model does not beat the baseline: {found}.{unsure * is_open}"
    return f"The model is ahead of the baseline, but by no more than chance could give: {found}."


def keep_validation(folder: RunFolder, scores: dict[str, Any]) -> None:
    """Stores the scores of the best weights, for the summary and the report."""
    if not (folder.path / VALIDATION_SCORES).parent.is_symlink():
        write_json(folder.path / VALIDATION_SCORES, scores)


def kept_validation(folder: RunFolder) -> dict[str, Any] | None:
    file = folder.path / VALIDATION_SCORES
    return read_json(file) if file.is_file() else None
