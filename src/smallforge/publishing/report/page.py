"""Renders runs, comparisons and studies as one self-contained HTML page."""

import json
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from smallforge.config.layering import NO_SENDING
from smallforge.config.model_names import CODE_SETTINGS, names_code
from smallforge.config.yaml_files import dump_yaml
from smallforge.evaluation.tallies import share_intervals
from smallforge.inference.chat import Chat
from smallforge.inference.decoding import complete
from smallforge.inference.sampling import Sampling
from smallforge.publishing.report import plots, summaries
from smallforge.publishing.report.headline import stored_headline
from smallforge.publishing.report.scores import kept_scores, score_table
from smallforge.publishing.report.summaries import Table
from smallforge.runs.custom_code import CustomCode
from smallforge.runs.folder import RunFolder
from smallforge.runs.loading.assembly import Loaded, open_run
from smallforge.runs.log import LogRow, read_rows
from smallforge.runs.scored_text import comparable_by, describe, overlap_warning
from smallforge.system.errors import InputError
from smallforge.system.files import read_json
from smallforge.tasks.encoder import EncoderTask
from smallforge.tasks.registry import task_named

_MOST_POINTS = 400
_CURVES = {
    "val_loss": ("Validation loss", "loss"),
    "loss": ("Training loss", "loss"),
    "val_bleu": ("Validation BLEU", "BLEU"),
    "val_chrf": ("Validation chrF", "chrF"),
    "val_exact_match": ("Validation answers that match exactly", "share"),
    "val_preference_accuracy": ("Validation preference accuracy", "share"),
    "lr": ("Learning rate", "learning rate"),
    "grad_norm": ("Gradient norm", "norm"),
    "C": ("C: coherence of hidden states", "(mean cosine + 1) / 2"),
    "H": ("H: entropy of predictions", "nats"),
    "R": ("R: spread of the top probability", "deviation / mean"),
}
_HOW_TO_READ = (
    "Lower is better for the loss and for bits per byte. "
    "Equal fingerprints mean equal validation tokens.",
    "Of the charts, go by the validation scores. If the validation loss rises while the training "
    "loss falls, the model is learning its data by heart. The other charts help to diagnose a run "
    "that went wrong, and have no good or bad direction.",
)


@dataclass
class Section:
    title: str
    tables: list[Table] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)
    settings: str = ""
    answers: list[list[str]] = field(default_factory=list)
    """A table of texts, with its header."""
    warnings: list[str] = field(default_factory=list)
    verdict: str = ""


def render(paths: list[Path], trust_code: bool) -> str:
    sections, runs = [], []
    for path in paths:
        if (path / "comparison.json").is_file():
            sections.append(_comparison(path))
        elif (path / "study.json").is_file():
            sections.append(_study(path))
        else:
            runs.append(RunFolder.existing(path))
    if runs:
        logs = {str(run.path): read_rows(run.log_file) for run in runs}
        summary = _summary(runs, logs)
        kept = [kept_scores(run) for run in runs]
        sections += filter(None, map(_result, runs))
        warnings = _comparability_warnings(runs)
        sections.append(Section("Training", [summary], _curves(logs), warnings=warnings))
        for run, scores in zip(runs, kept, strict=True):
            sections += [Section(title, tables, answers=texts) for title, tables, texts in scores]
            sections.append(_run(run, logs[str(run.path)], trust_code))
    environment = Environment(
        loader=PackageLoader("smallforge.publishing.report", ""), autoescape=True
    )
    title = ", ".join(path.absolute().name for path in paths)
    return environment.get_template("page.html").render(
        title=title, sections=sections, svg=plots.as_svg
    )


def _points(rows: list[LogRow], key: str) -> tuple[list[Any], list[Any]]:
    found = [row for row in rows if isinstance(row.get(key), int | float)]
    found = found[::-1][:: math.ceil(len(found) / _MOST_POINTS) or 1][::-1]
    return [row["step"] for row in found], [row[key] for row in found]


def _curves(logs: dict[str, list[LogRow]], keys: tuple[str, ...] = tuple(_CURVES)) -> list[Figure]:
    figures = []
    for key in keys:
        series = {name: _points(rows, key) for name, rows in logs.items()}
        if any(steps for steps, _ in series.values()):
            figures.append(plots.lines(_CURVES[key][0], "step", _CURVES[key][1], series))
    return figures


def _summary(runs: list[RunFolder], logs: dict[str, list[LogRow]]) -> Table:
    rows = [["run", "model", "parameters", "steps", "best loss", "bits per byte", "tokens/s"]]
    for run in runs:
        log = logs[str(run.path)]
        if not log or not log[-1]["step"]:
            raise InputError(f"{run.path} has logged nothing yet. Run: {run.resume_command}")
        best = min(
            (row for row in log if row.get("val_loss") is not None),
            key=lambda row: row["val_loss"],
            default={},
        )
        scores = (
            f"{best[key]:.4f}" if best.get(key) is not None else "-"
            for key in ("val_loss", "val_bpb")
        )
        name, speed = (
            run.read_settings().model.label,
            log[-1]["tokens"] / log[-1]["train_seconds"],
        )
        rows.append(
            [
                str(run.path),
                name,
                f"{run.read_record().parameters:,}",
                f"{log[-1]['step']:,}",
                *scores,
                f"{speed:,.0f}",
            ]
        )
    scored: dict[str, list[str]] = {}
    for run in runs:
        text = run.read_record().validation
        said = describe(text) if text else "text that its version of smallforge did not record"
        scored.setdefault(said, []).append(str(run.path))
    notes = [f"{', '.join(names)}: scored on {said}." for said, names in scored.items()]
    return rows, [*notes, *_HOW_TO_READ]


def _result(run: RunFolder) -> Section | None:
    """Whether the model is any good, and whether its score can be believed."""
    if not (found := stored_headline(run)):
        return None
    verdict, table = found
    warnings = list(filter(None, [overlap_warning(run.read_record().validation)]))
    return Section(f"Result of {run.path}", [table], warnings=warnings, verdict=verdict)


def _comparability_warnings(runs: list[RunFolder]) -> list[str]:
    """A warning if the runs were not scored on the same text."""
    texts = [text for run in runs if (text := run.read_record().validation)]
    remedy = "`smallforge eval RUN --against OTHER` scores two on the same."
    if len(runs) > max(len(texts), 1):
        return [f"These runs may not have been scored on the same text. {remedy}"]
    score = comparable_by(texts)
    if score == "bpb":
        return ["These runs read their validation text in different tokens: go by bits per byte."]
    unlike = "These runs were not scored on the same text, so their losses do not compare."
    return [] if score else [f"{unlike} {remedy}"]


def _run(folder: RunFolder, rows: list[LogRow], trust_code: bool) -> Section:
    section = Section(str(folder.path), settings=dump_yaml(folder.read_settings().flat()))
    is_encoder = isinstance(task_named(folder.read_record().kind), EncoderTask)
    if not (rows[0]["step"] or is_encoder):  # an encoder's base has no head to be scored with
        section.tables.append(_scores_against_base(folder, rows))
    for prefix, title in {
        "val_exit_rate_": "Share of tokens that exit",
        "anchor_norm_": "Anchor norms",
    }.items():
        keys = dict.fromkeys(key for row in rows for key in row if key.startswith(prefix))
        if series := {f"layer {key.removeprefix(prefix)}": _points(rows, key) for key in keys}:
            section.figures.append(plots.lines(title, "step", "", series))
    for file in sorted(folder.path.glob("probes/*.json")):
        section.figures.append(plots.probe_figure(result := read_json(file)))
        section.tables.append(summaries.of_probe(result))
    try:
        loaded = open_run(folder.path, torch.device("cpu"), CustomCode(trust_code))
    except InputError as error:
        section.texts["No sample"] = str(error)
    else:
        section.figures += _attention_reach(loaded)
        if not (loaded.model.translates or is_encoder):
            section.texts["Sample"] = _sample(loaded)
    config = shlex.quote(str(folder.settings_file))
    command = f"smallforge train --config {config} --output-dir NEW_FOLDER"
    section.texts |= _to_repeat(command, folder.read_settings().flat())
    return section


def _scores_against_base(folder: RunFolder, rows: list[LogRow]) -> Table:
    best = next((row for row in reversed(rows) if row.get("best")), rows[0])
    task, base = task_named(folder.read_record().kind), folder.read_settings().base.path
    keys = ("loss", "bpb", "accuracy", *task.metrics, "longer_answer_accuracy", "rows")
    tuned, first = (
        {key: row.get(f"val_{key}") for key in keys}
        | {f"{k.removeprefix('val_')}_interval": v for k, v in share_intervals(row).items()}
        for row in (best, rows[0])
    )
    names = [f"the best weights, of step {best['step']:,}", "the base"]
    command = shlex.join(["smallforge", "eval", str(folder.path), "--against", base or "BASE"])
    more = f"On the validation data. For a verdict, and with --answers for answers: {command}"
    table, notes = score_table(tuned | {"against": first}, names)
    return table, [*notes, more]


def _attention_reach(loaded: Loaded) -> list[Figure]:
    """For layers that offer `reach()`: how far back each head sees."""
    found = [m.reach().tolist() for m in loaded.model.modules() if hasattr(m, "reach")]  # type: ignore[operator]
    if not found:
        return []
    heads, layers = ([str(n) for n in range(size)] for size in (len(found[0]), len(found)))
    top = min(max(map(max, found)), loaded.settings.training.seq_len)
    return [
        plots.heat_map(
            "Tokens until attention fades by e", "head", "layer", heads, layers, found, top
        )
    ]


def _sample(loaded: Loaded) -> str:
    tokenizer, sampling = loaded.vocabulary.tokenizer, Sampling(max_new_tokens=200, seed=0)
    if not task_named(loaded.record.kind).running_text:
        question = "".join(
            c
            for c in "What is a good way to learn?"
            if tokenizer.kind != "char" or not tokenizer.unseen(c)
        )
        chat = Chat(loaded.model, tokenizer, loaded.settings.training.seq_len)
        return f"{question}\n\n{chat.ask(question, sampling).text}"
    start = tokenizer.start_ids or [tokenizer.eos_id or 0]
    return complete(loaded.model, tokenizer, start, sampling, []).text


def _to_repeat(
    command: str, settings: dict[str, Any], entrants: Sequence[str] = ()
) -> dict[str, str]:
    texts = {"To repeat it": command}
    names = [*entrants, *(str(settings.get(key)) for key in CODE_SETTINGS)]
    if code := list(filter(names_code, names)):
        warning = f"Repeating it runs the Python code in {', '.join(code)}. Read that first."
        return {"Take care": f"{warning} A run's own file also needs --trust-code."} | texts
    return texts


def _command(words: list[str], settings: dict[str, Any]) -> str:
    spelled = (
        f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in settings.items()
        if key not in NO_SENDING
    )
    return shlex.join(
        ["smallforge", *words, *(part for each in spelled for part in ("--set", each))]
    )


def _comparison(path: Path) -> Section:
    outcome = read_json(path / "comparison.json")
    results, count = outcome["results"], len(outcome["models"])
    last, figures, unit = results[-count:], [], summaries.unit_of(outcome)
    names = [f"{n + 1}. {each.get('label', each['model'])}" for n, each in enumerate(last)]
    words = ["compare", *outcome["models"], "--seeds", str(outcome["seeds"])]
    words += ["--lr-trials", str(outcome["lr_trials"])]
    for key in ("match", "tokens_per_parameter"):
        words += [f"--{key.replace('_', '-')}", str(outcome[key])] if key in outcome else []
    root, at = path, ""
    if sizes := outcome.get("sizes"):
        words += ["--sizes", ",".join(sizes)]
        figures += _scaling({name: results[n::count] for n, name in enumerate(names)}, unit)
        size = last[0]["size"]
        root = next((p for p in path.glob("size-*") if p.name == f"size-{size}"), path)
        at = f" at {size}"
    figures.append(plots.intervals(last, f"Held-out loss{at}, with 95% intervals", unit))
    searches: plots.Points = {
        name: [(t["lr"], t["loss"], None) for t in each.get("lr_search", ()) if t["loss"]]
        for name, each in zip(names, last, strict=True)
    }
    if any(searches.values()):
        figures.append(plots.on_log_scale(f"Learning rate search{at}", "learning rate", searches))
    logs = {
        name: read_rows(file)
        for n, name in enumerate(names)
        for file in sorted(root.glob(f"entrant-{n + 1}/seed-*/training_log.jsonl"))[:1]
    }
    return Section(
        "Comparison",
        [summaries.of_comparison(outcome)],
        figures + _curves(logs, ("loss",)),
        _to_repeat(_command(words, outcome["settings"]), outcome["settings"], outcome["models"]),
        warnings=outcome.get("warnings", []),
    )


def _scaling(entrants: dict[str, list[dict[str, Any]]], unit: str) -> list[Figure]:
    """Plot loss against both FLOPs and time, since a model can be cheap in one and not the
    other."""
    figures = []
    for key, title, label in (
        ("flops", "Loss against compute", "FLOPs of training"),
        ("train_seconds", "Loss against time", "seconds of training"),
    ):
        series: plots.Points = {
            name: [(each[key], each["mean"], each["interval"]) for each in results if key in each]
            for name, results in entrants.items()
        }
        if any(series.values()):
            prefixes = key == "flops"
            figures.append(plots.on_log_scale(title, label, series, prefixes=prefixes, unit=unit))
    return figures


def _study(path: Path) -> Section:
    outcome = read_json(path / "study.json")
    numbers = [int(trial["number"]) for trial in outcome["trials"]]
    ranked = sorted(numbers, key=lambda number: number != outcome["best_trial"])[:12]
    logs = {f"trial {n}": read_rows(path / f"trial-{n}" / "training_log.jsonl") for n in ranked}
    command = _command(["tune", "--trials", str(len(numbers))], outcome["settings"])
    return Section(
        "Study",
        [summaries.of_study(outcome)],
        _curves(logs, (f"val_{outcome['metric']}",)),
        _to_repeat(command, outcome["settings"]),
        dump_yaml(outcome["best_params"]),
    )
