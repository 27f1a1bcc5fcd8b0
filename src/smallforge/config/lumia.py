"""The config file of the original Lumia trainer, in smallforge's terms."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from smallforge.config.settings import FIELDS
from smallforge.system.errors import InputError, suggestion

STREAM_MICRO_BATCHES = 50_000
_RENAMED = {
    "training.per_device_train_batch_size": "training.batch_size",
    "training.per_device_eval_batch_size": "evaluation.batch_size",
    "training.learning_rate": "optimizer.lr",
    "training.max_grad_norm": "optimizer.clip",
    "training.weight_decay": "optimizer.weight_decay",
    "training.warmup_ratio": "optimizer.warmup_ratio",
    "training.output_dir": "output.dir",
    "training.hf_repo_id": "output.hf_repo",
    "training.compile": "training.compile",
    "data.train_file": "data.dataset",
    "data.eval_split_ratio": "data.val_fraction",
    "data.max_seq_length": "training.seq_len",
    "data.hf_repo_name": "data.subset",
    "data.hf_split": "data.split",
    "data.hf_num_eval": "data.val_rows",
    "qlora.enabled": "lora.quantize",
    "qlora.r": "lora.rank",
    "qlora.alpha": "lora.alpha",
    "qlora.dropout": "lora.dropout",
}
_CONVERTED: dict[str, Any] = {
    "training.use_cpu": False,
    "training.gradient_accumulation_steps": 4,
    "training.num_train_epochs": 1.0,
    "training.max_steps": -1,
    "training.logging_steps": 5,
    "training.save_steps": 200,
    "data.hf_repo": "",
    "cft.enabled": False,
    "cft.resume_checkpoint": "",
    "cft.reset_embeddings": False,
}


def convert(sections: dict[str, Any], origin: str) -> dict[str, Any]:
    """The file's values by `section.key`. Keys that are smallforge's own pass through."""
    flat: dict[str, Any] = {}
    given = dict(_CONVERTED)
    for section, values in sections.items():
        if not isinstance(values, dict | None):
            raise InputError(f"{origin}: {section} should be a section of settings.")
        for name, value in (values or {}).items():
            key = f"{section}.{name}".lower()
            if value is None or value == "":
                continue
            if key in _CONVERTED:
                given[key] = _typed(key, value, origin)
            elif key in _RENAMED:
                flat[_RENAMED[key]] = value
            elif key in FIELDS or key.startswith("model."):
                flat[f"{section}.{name}"] = value
            else:
                hint = suggestion(key, [*_RENAMED, *_CONVERTED, *FIELDS])
                raise InputError(f"{origin}: there is no setting {key}. {hint}")
    return flat | _lengths(given) | _sources(given, flat.get("output.hf_repo"), origin)


def _typed(key: str, value: Any, origin: str) -> Any:
    try:
        return TypeAdapter(type(_CONVERTED[key])).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{origin}: {key} is {value!r}: {error.errors()[0]['msg']}.") from None


def _lengths(given: dict[str, Any]) -> dict[str, Any]:
    accumulation = given["training.gradient_accumulation_steps"]

    def steps(micro_batches: int) -> int:
        return -(-micro_batches // max(accumulation, 1))

    flat = {
        "training.grad_accum": accumulation,
        "output.log_every": steps(given["training.logging_steps"]),
        "output.save_every": steps(given["training.save_steps"]),
        "evaluation.every": steps(given["training.save_steps"]),
    }
    if given["training.max_steps"] > 0:
        return flat | {"training.max_steps": steps(given["training.max_steps"])}
    if given["data.hf_repo"]:
        return flat | {"training.max_steps": steps(STREAM_MICRO_BATCHES)}
    return flat | {"training.epochs": given["training.num_train_epochs"]}


def _sources(given: dict[str, Any], repository: str | None, origin: str) -> dict[str, Any]:
    flat: dict[str, Any] = {"output.push": True} if repository else {}
    if given["training.use_cpu"]:
        flat["training.device"] = "cpu"
    if given["data.hf_repo"]:
        flat["data.dataset"] = given["data.hf_repo"]
    if given["cft.enabled"]:
        checkpoint = given["cft.resume_checkpoint"]
        if not checkpoint:
            raise InputError(f"{origin}: cft.enabled needs cft.resume_checkpoint.")
        if repository and not Path(checkpoint).exists() and checkpoint.count("/") < 2:
            checkpoint = f"{repository}/{checkpoint}"
        flat["base.path"], flat["base.partial"] = checkpoint, True
        flat["base.reset_embeddings"] = given["cft.reset_embeddings"]
    return flat
