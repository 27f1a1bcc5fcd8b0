"""A model card, from what the run really did."""

import os
import re

from smallforge.config.yaml_files import dump_yaml
from smallforge.runs.folder import RunFolder
from smallforge.runs.log import read_rows
from smallforge.tasks.registry import task_named

_SCORES = {
    "val_loss": "loss (nats a token)",
    "val_perplexity": "perplexity",
    "val_bpb": "bits a byte",
    "val_bleu": "BLEU (greedy)",
    "val_chrf": "chrF (greedy)",
    "val_exact_match": "exact match (greedy)",
    "val_preference_accuracy": "preference accuracy",
    "val_longer_answer_accuracy": "accuracy of always choosing the longer answer",
    "val_valid_json": "valid JSON (greedy)",
}


def model_card(folder: RunFolder) -> str:
    record, rows = folder.read_record(), read_rows(folder.log_file)
    best = next((row for row in reversed(rows) if row.get("best")), {})
    settings = {
        key: os.path.basename(value) if isinstance(value, str) and os.path.isabs(value) else value
        for key, value in folder.read_settings().flat().items()
        if value is not None and not key.startswith("output.")
    }
    listing = dump_yaml(settings)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", listing))])
    task = task_named(record.kind)
    names = _SCORES if task.unit == "tokens" else _SCORES | {"val_loss": f"loss ({task.name})"}
    scores = "".join(
        f"| {name} | {best[key]:.4f} |\n"
        for key, name in names.items()
        if best.get(key) is not None
    )
    return (
        f"---\npipeline_tag: {task.pipeline_tag}\ntags:\n- smallforge\n---\n\n"
        f"# A model trained with smallforge\n\n"
        f"It has {record.parameters:,} parameters. The best weights are those of step "
        f"{best.get('step', 0):,}, after {best.get('tokens', 0):,} {task.unit}.\n\n"
        f"| on the validation data | score |\n| --- | --- |\n{scores}\n"
        f"## Settings\n\n{fence}yaml\n{listing}{fence}\n"
    )
