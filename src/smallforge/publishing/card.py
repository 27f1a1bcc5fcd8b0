"""Writes a model card from a run's settings, record and log."""

import os
import re
from collections.abc import Sequence
from typing import Any

import yaml

from smallforge.config.settings import Settings
from smallforge.config.yaml_files import dump_yaml
from smallforge.evaluation.tallies import share_intervals
from smallforge.models.ngram.switch import stores_text
from smallforge.runs.folder import RunFolder
from smallforge.runs.log import read_rows
from smallforge.runs.record import RunRecord
from smallforge.runs.scored_text import overlap_warning
from smallforge.system.downloads import REPOSITORY
from smallforge.tasks.registry import task_named

_SCORES = {
    "val_loss": "loss (nats a token)",
    "val_perplexity": "perplexity",
    "val_bpb": "bits per byte",
    "val_bleu": "BLEU (greedy)",
    "val_chrf": "chrF (greedy)",
    "val_exact_match": "exact match (greedy)",
    "val_preference_accuracy": "preference accuracy",
    "val_longer_answer_accuracy": "accuracy of always choosing the longer answer",
    "val_valid_json": "valid JSON (greedy)",
}
_NGRAM_NOTICE = " It holds the commonest n-grams of its training text, which can be read out of it."
_LEFT_BEHIND = " The scores are those of the run with its n-gram model, which this export lacks."


def model_card(
    folder: RunFolder,
    prefixes: Sequence[str] = (),
    usage: str = "",
    exported: Settings | None = None,
) -> str:
    """The card as Markdown. It starts with `usage`, and tells the reader to put one of `prefixes`
    before each input. `exported` are the settings of an export, which may lack a part."""
    record, rows = folder.read_record(), read_rows(folder.log_file)
    settings = folder.read_settings()
    best = next((row for row in reversed(rows) if row.get("best")), {})
    listing = dump_yaml(
        {
            key: _without_folders(value)
            for key, value in settings.flat().items()
            if value is not None and not key.startswith("output.")
        }
    )
    task = task_named(record.kind)
    names = (
        _SCORES if task.unit == "tokens" else _SCORES | {"val_loss": f"loss ({task.public_name})"}
    )
    intervals = {
        key: f" (95% interval: {low:.3f} to {high:.3f}, on {best['val_rows']:,} rows)"
        for key, (low, high) in share_intervals(best).items()
    }
    scores = "".join(
        f"| {name} | {best[key]:.4f}{intervals.get(key, '')} |\n"
        for key, name in names.items()
        if best.get(key) is not None
    )
    if warning := overlap_warning(record.validation):
        scores += f"\n**Warning:** {warning}\n"
    front_matter = {"pipeline_tag": task.pipeline_tag, "tags": ["smallforge"]}
    if record.transformers and REPOSITORY.fullmatch(settings.base.path or ""):
        front_matter["base_model"] = settings.base.path or ""
    notice = _NGRAM_NOTICE if stores_text(exported or settings) else ""
    if stores_text(settings) and not notice:
        notice = _LEFT_BEHIND
    quoted = " or ".join(_inline_code(f'"{prefix}"') for prefix in prefixes)
    prefixing = f"Put {quoted} before each text that it is to read.\n\n" if prefixes else ""
    return (
        f"---\n{yaml.safe_dump(front_matter)}---\n\n"
        f"# A model trained with smallforge\n\n"
        f"{usage}{_origin(settings, record)}\n\n{prefixing}"
        f"It has {record.parameters:,} parameters. The best weights are those of step "
        f"{best.get('step', 0):,}, after {best.get('tokens', 0):,} {task.unit}.{notice}\n\n"
        f"| on the validation data | score |\n| --- | --- |\n{scores}\n"
        f"## Settings\n\n{code_block(listing, 'yaml')}"
    )


def code_block(code: str, language: str) -> str:
    """`code` ends with a line break. No backticks in it can close the block."""
    fence = _fence(code, 3)
    return f"{fence}{language}\n{code}{fence}\n"


def _origin(settings: Settings, record: RunRecord) -> str:
    data = settings.data
    trained, scored = (
        " and ".join(map(_inline_code, n)) for n in (data.datasets, data.val_datasets)
    )
    on = f"on {trained}, and validated on {scored or 'held-out text of the same data'}."
    if not settings.base.path:
        return f"It was trained from scratch {on}"
    licence = (
        f"The base's licence is {_inline_code(record.base_licence)}."
        if record.base_licence
        else "The run recorded no licence for its base: look that up before you pass it on."
    )
    return f"It was fine-tuned from {_inline_code(settings.base.path)} {on} {licence}"


def _without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return os.path.basename(value) if isinstance(value, str) and os.path.isabs(value) else value


def _inline_code(name: str) -> str:
    """Quote a user's text so that Markdown shows it literally."""
    text = " ".join(_without_folders(name).split())
    fence, gap = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{gap}{text}{gap}{fence}"


def _fence(text: str, shortest: int) -> str:
    """A run of backticks that is longer than any in `text`."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
