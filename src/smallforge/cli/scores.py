"""What `eval` prints: the score that matters first, then the others, then what went wrong."""

from typing import Any

from smallforge.cli.summary import one_line
from smallforge.publishing.report.scores import BASELINES, answer_table, score_table
from smallforge.publishing.report.task_tables import detail_tables
from smallforge.system.console import counted, table

_MOST_ROWS, _MOST_FAILURES = 15, 3
_LEADING = {
    "preference_accuracy": (
        "Preference accuracy",
        "the share of pairs in which training favoured the chosen answer. Chance is 0.5.",
    ),
    "likelier_answer_accuracy": (
        "Likelier answer accuracy",
        "the share of pairs whose chosen answer the model finds likelier. Chance is 0.5.",
    ),
    "pair_accuracy": (
        "Pair accuracy",
        "the share of pairs whose grammatical sentence the model prefers. Chance is 0.5.",
    ),
    "exact_match": ("Exact match", "the share of answers that equal the expected one."),
    "chrf": ("chrF", "the likeness to the expected text, from 0 to 100. Higher is better."),
    "bpb": (
        "Bits per byte",
        "how surprised the model is by the text, for each byte. Lower is better.",
    ),
    "loss": ("Loss", "the mean cross-entropy of a token, in nats. Lower is better."),
}
"""The first of these that a model has is the one that leads."""
_BY_LENGTH = {
    "longer_answer_accuracy": "always the longer answer",
    "shorter_sentence_accuracy": "always the shorter sentence",
}
_MEANINGS = {
    "perplexity": "perplexity restates the loss for a token: lower is better.",
    "word_perplexity": "word_perplexity is the same for a whole word, so it is larger.",
    "accuracy": "next tokens guessed is the share of tokens that were the model's first guess.",
    "overlap": "overlap is the share of this data that also occurs in the training data.",
}
_STABILITY = {
    "C": "C is coherence: how alike the hidden states of one sequence are, from 0 to 1.",
    "H": "H is entropy: how uncertain the model is of the next token, in nats.",
    "R": "R is how much the top probability varies: its standard deviation over its mean.",
}
_OF_TOKENS = ("perplexity", "bpb", "accuracy", "tokens")
"""These say little of a model that is judged by its whole answers."""


def describe_scores(scores: dict[str, Any], names: list[str], shown: list[str]) -> str:
    """`shown` is the run's `output.show`. C, H and R appear only if it names them."""
    leading = _leading(scores)
    hidden = {*(_STABILITY.keys() - set(shown)), *_inapplicable(scores, leading)}
    order = sorted(scores, key=lambda key: (key != leading, key not in ("bleu", "macro_f1")))
    kept = {key: scores[key] for key in order if key.removesuffix("_interval") not in hidden}
    rows, notes = score_table(kept, names)
    meanings = _MEANINGS | _STABILITY
    notes += [meaning for key, meaning in meanings.items() if kept.get(key) is not None]
    tables = [(rows, notes), *detail_tables(scores, _MOST_ROWS)]
    parts = [_headline(scores, leading, names)] if leading else []
    parts += ["\n".join([table(rows), *notes]) for rows, notes in tables]
    header, *failures = answer_table(scores.get("failures", [])[:_MOST_FAILURES], names)
    for failure in failures:
        lines = [
            [f"  {label}", one_line(text)] for label, text in zip(header, failure, strict=True)
        ]
        parts.append(f"Not an exact match:\n{table(lines)}")
    return "\n\n".join(parts)


def _leading(scores: dict[str, Any]) -> str | None:
    if scores.get("exact_match") == 0 and "baseline" not in scores and "chrf" in scores:
        return "chrf"  # free text never matches exactly
    return next((key for key in _LEADING if scores.get(key) is not None), None)


def _inapplicable(scores: dict[str, Any], leading: str | None) -> list[str]:
    hidden = list(_OF_TOKENS) if leading in ("exact_match", "chrf") else []
    if "per_label" in scores or "per_field" in scores:
        hidden += ["loss", "chrf", "stopped"]
    references = [row["reference"].lstrip() for row in scores.get("examples", [])]
    if not (scores.get("valid_json") or any(text.startswith(("{", "[")) for text in references)):
        hidden.append("valid_json")
    return hidden


def _headline(scores: dict[str, Any], key: str, names: list[str]) -> str:
    (name, meaning), form = _LEADING[key], ".1f" if key == "chrf" else ".3f"
    line = f"{name}: {scores[key]:{form}}"
    if key == "chrf" and "bleu" in scores:
        line += f" (BLEU {scores['bleu']:.1f})"
    elif unit := next((unit for unit in ("rows", "pairs", "tokens") if scores.get(unit)), None):
        line += f" on {counted(scores[unit], unit.removesuffix('s'))}"
    if rivals := [f"{value:{form}} for {who}" for who, value in _rivals(scores, key, names)]:
        line += f", against {' and '.join(rivals)}"
    return f"{line}.\nThis is {meaning}"


def _rivals(scores: dict[str, Any], key: str, names: list[str]) -> list[tuple[str, float]]:
    """What the leading score stands beside: the baseline, and any second model."""
    found = [(name, scores.get(f"{method}_{key}")) for method, name in BASELINES.items()]
    if baseline := scores.get("baseline"):
        found.append((baseline["name"], baseline["exact_match"]))
    if key.endswith("_accuracy"):
        found += [(name, scores.get(own)) for own, name in _BY_LENGTH.items()]
    found.append((names[-1], scores.get("against", {}).get(key)))
    return [(name, value) for name, value in found if value is not None]
