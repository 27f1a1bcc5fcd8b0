"""Formats results as tables with notes, for both the terminal and the report."""

from typing import Any

from smallforge.runs.scored_text import describe, overlap_warning
from smallforge.system.console import megabytes
from smallforge.system.files import quoted

Table = tuple[list[list[str]], list[str]]
_BITS = "bits per byte"


def _shown(value: Any, form: str = ".4g") -> str:
    return "-" if value is None else format(value, form) if isinstance(value, float) else str(value)


def unit_of(outcome: dict[str, Any]) -> str:
    """The unit of a comparison's losses."""
    return _BITS if outcome.get("compared_by") == "bpb" else "nats a token"


def of_comparison(outcome: dict[str, Any]) -> Table:
    """The table of a comparison, without its warnings. Format 1 has only losses and verdicts."""
    results = outcome["results"]
    widths = [high - low for low, high in filter(None, (each["interval"] for each in results))]
    loss = ".4f" if min(widths, default=1) < 0.002 else ".3f"

    def span(bounds: Any, form: str) -> str:
        return f"{bounds[0]:{form}} to {bounds[1]:{form}}" if bounds else "-"

    def difference(result: dict[str, Any]) -> str:
        value, bounds = (
            _shown(result.get("difference"), f"+{loss}"),
            result.get("difference_interval"),
        )
        return f"{value} ({span(bounds, f'+{loss}')})" if bounds else value

    cells = [
        {
            "size": each.get("size", "-"),
            "model": each.get("label", each["model"]),
            _BITS if unit_of(outcome) == _BITS else "loss": _shown(each["mean"], loss),
            "95% interval": span(each["interval"], loss),
            "difference": difference(each),
            "verdict": each["verdict"],
            "shape": f"{each['layers'] or '?'}x{each['width']}" if each.get("width") else "-",
            "parameters": f"{each['parameters']:,}",
            "lr": _shown(each.get("lr")) + "*" * each.get("lr_at_edge", False),
            "steps": f"{each['steps']:,}" if "steps" in each else "-",
            "tokens/s": _shown(each.get("tokens_per_second"), ",.0f"),
            "memory": megabytes(each["memory_bytes"]) if each.get("memory_bytes") else "-",
        }
        for each in results
    ]
    columns = [name for name in cells[0] if any(row[name] != "-" for row in cells)]
    rows = [columns, *([row[name] for name in columns] for row in cells)]
    return rows, _comparison_notes(outcome)


def _comparison_notes(outcome: dict[str, Any]) -> list[str]:
    results, seeds, notes = outcome["results"], outcome["seeds"], []
    for each in results:
        name = each.get("label", each["model"]) + (f" at {each['size']}" if "size" in each else "")
        if "detail" in each:
            notes.append(f"{name}: {each['detail']}")
        elif needed := each.get("seeds_needed"):
            notes.append(f"{name}: if the difference is real, about {needed} seeds would show it.")
        elif each["verdict"] == "inconclusive" and each.get("difference_interval"):
            notes.append(f"{name}: the difference is too small for a hundred seeds to settle.")
    for label, curve in outcome.get("scaling", {}).items():
        ends = curve["exponent_interval"]
        notes.append(
            f"{label}: loss = {curve['coefficient']:.3g} x N^{-curve['exponent']:.3f}, for N "
            f"parameters without embeddings. Its exponent is {curve['exponent']:.3f}"
            + (f" (95% interval {ends[0]:.3f} to {ends[1]:.3f})." if ends else ".")
        )
    if seeds == 1:
        notes.append("One seed gives no interval and no verdict.")
    if seeds == 1 or any(each.get("seeds_needed") for each in results):
        notes.append(
            f"To add seeds, raise --seeds and give --output-dir {quoted(outcome['output_dir'])}"
        )
    if any(each.get("lr_at_edge") for each in results):
        notes.append("* At the edge of the learning rates tried, so a better one may lie beyond.")
    if outcome["lr_trials"] == 1:
        notes.append("No learning rate was searched, so a verdict may only reflect those used.")
    text = describe(outcome["validation"]) if "validation" in outcome else "held-out text"
    notes.append(f"Loss in {unit_of(outcome)}, over {seeds} seed{'s' * (seeds > 1)}, on {text}.")
    notes += filter(None, [overlap_warning(outcome.get("validation"))])
    if bigram := outcome.get("bigram_loss"):
        notes.append(f"A bigram model scores {bigram:.3f} there.")
    return notes


def of_study(outcome: dict[str, Any]) -> Table:
    keys = list(dict.fromkeys(key for trial in outcome["trials"] for key in trial["params"]))
    sign = 1 if outcome["metric"] == "loss" else -1
    ranked = sorted(
        outcome["trials"], key=lambda t: (t["state"] != "complete", sign * (t["value"] or 0))
    )
    rows = [["trial", "state", outcome["metric"], "steps", *keys]]
    for trial in ranked:
        cells = [trial["number"], trial["state"], _shown(trial["value"], ".4f"), trial["steps"]]
        rows.append(
            [*map(_shown, cells), *(_shown(trial["params"].get(key), ".3g") for key in keys)]
        )
    return rows, [
        f"Pruning saved {outcome['steps_saved']:.0%} of the steps.",
        *_confirmation_notes(outcome.get("confirmation"), outcome["metric"]),
        f"To train with the best: smallforge train --config {quoted(outcome['config'])}",
    ]


def _confirmation_notes(found: dict[str, Any] | None, metric: str) -> list[str]:
    if not found:
        return ["The winner was not scored on other text, so its score is likely too good."]
    winner, defaults = (_shown(found[key], ".4f") for key in ("winner", "defaults"))
    other = "The defaults did not train." if defaults == "-" else f"The defaults have {defaults}."
    notes = [f"On text that did not choose it, the winner's {metric} is {winner}. {other}"]
    if verdict := found.get("verdict"):
        said = "not clearly different from" if verdict == "inconclusive" else f"{verdict} than"
        notes.append(f"That model is {said} the defaults' one. Each had one seed.")
    notes += filter(None, [overlap_warning(found["validation"])])
    return [*notes, f"That text is {describe(found['validation'])}."]


COPYING = {
    "after_training_prompts": "written after training prompts",
    "after_held_out_prompts": "written after held-out prompts",
    "held_out": "held-out text",
}


def _of_copying(result: dict[str, Any]) -> Table:
    rows = [[name, f"{result[key]:.1%}"] for key, name in COPYING.items()]
    return [["text", "copied"], *rows], [
        f"The share that lies in matches of {result['match_tokens']} tokens (about "
        f"{result['match_bytes']} bytes) or more with the training text. That of held-out text "
        "is what such text repeats by itself.",
        f"It wrote {result['written_tokens']:,} tokens in {result['texts']} texts, at temperature "
        f"{result['temperature']}. The longest copied stretch has {result['longest_bytes']} bytes.",
        *(f"Copied: {text!r}" for text in result.get("examples", ())),
    ]


def of_probe(result: dict[str, Any]) -> Table:
    if result["probe"] == "copying":
        return _of_copying(result)
    if result["probe"] == "recall":
        rows = [
            [str(r["pairs"]), f"{r['accuracy']:.1%}", f"{r['guessing']:.1%}"]
            for r in result["results"]
        ]
        return [["pairs", "accuracy", "guessing"], *rows], [
            f"After {result['steps']} steps of training."
        ]
    trained = f"It was trained at length {result['training_length']}."
    if result["probe"] == "length":
        rows = [[f"{p['from']} to {p['to']}", f"{p['loss']:.3f}"] for p in result["positions"]]
        return [["positions", "loss"], *rows], [trained]
    by_length: dict[int, list[str]] = {}
    for cell in result["cells"]:
        by_length.setdefault(cell["length"], []).append(
            f"{cell['gain']:+.2f}{'*' * cell['remembered']}"
        )
    depths = [
        f"depth {depth:.0%}" for depth in dict.fromkeys(cell["depth"] for cell in result["cells"])
    ]
    control = "with another word in it" if "control" in result else "without it"
    return [["length", *depths], *([str(size), *gains] for size, gains in by_length.items())], [
        f"Nats by which the fact makes its answer likelier than the same text {control}.",
        f"* Remembered: the 95% interval lies above half a nat. {trained}",
    ]
