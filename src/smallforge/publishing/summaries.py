"""Results as rows of text with notes, for the terminal and the report alike."""

from typing import Any

from smallforge.system.console import megabytes
from smallforge.system.files import quoted

Table = tuple[list[list[str]], list[str]]


def _shown(value: Any, form: str = ".4g") -> str:
    return "-" if value is None else format(value, form) if isinstance(value, float) else str(value)


def of_comparison(outcome: dict[str, Any]) -> Table:
    rows = [
        ["model", "loss", "95% interval", "verdict", "parameters", "rate", "tokens/s", "memory"]
    ]
    notes = []
    for result in outcome["results"]:
        bounds, memory = result["interval"], result.get("memory_bytes")
        rows.append(
            [
                result["model"],
                _shown(result["mean"], ".4f"),
                f"{bounds[0]:.4f} to {bounds[1]:.4f}" if bounds else "-",
                result["verdict"],
                f"{result['parameters']:,}",
                _shown(result.get("lr")) + "*" * result.get("lr_at_edge", False),
                _shown(result.get("tokens_per_second"), ",.0f"),
                megabytes(memory) if memory else "-",
            ]
        )
        notes += [f"{result['model']}: {result['detail']}"] if "detail" in result else []
    if any(result.get("lr_at_edge") for result in outcome["results"]):
        notes.append(
            "* At the edge of the rates tried, so a better one may lie beyond: raise --lr-trials."
        )
    return rows, [*notes, f"Loss in nats a token on held-out text, over {outcome['seeds']} seeds."]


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
        f"To train with the best: smallforge train --config {quoted(outcome['config'])}",
    ]


def of_probe(result: dict[str, Any]) -> Table:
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
    return [["length", *depths], *([str(size), *gains] for size, gains in by_length.items())], [
        "Nats by which the fact makes its answer likelier than the same text without it.",
        f"* Remembered: the 95% interval lies above half a nat. {trained}",
    ]
