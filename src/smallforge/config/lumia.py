"""The config file of the original Lumia trainer, in smallforge's terms."""

from collections.abc import Container
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from smallforge.config.scopes import ARCHITECTURE_OPTIONS
from smallforge.config.settings import FIELDS
from smallforge.system.console import log
from smallforge.system.errors import InputError

STREAM_MICRO_BATCHES = 50_000
CHECKPOINT = "checkpoint.pt"
"""The file that Lumia saves its weights to, and restores them from."""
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
            if str(section).lower() in ("training", "data", "qlora", "cft"):
                raise InputError(f"{origin}: {section} should be a section of settings.")
            _ignore(str(section), origin)
            continue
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
                _ignore(key, origin)
    return flat | _lengths(given) | _sources(given, flat.get("output.hf_repo"))


def _ignore(key: str, origin: str) -> None:
    """Lumia passes over keys that it does not know, so its users' files have them."""
    near = get_close_matches(key, [*_RENAMED, *_CONVERTED, *FIELDS], n=1, cutoff=0.85)
    hint = f" Did you mean {near[0]}?" if near else ""
    log.warning("%s: %s is ignored, as it is by Lumia.%s", origin, key, hint)


def completed(from_file: dict[str, Any], typed: dict[str, Any], origin: str) -> dict[str, Any]:
    """The converted file with the flags that were `typed`, and whatever depends on both."""
    given = from_file | typed
    if str(given.get("model.name", "lumia")).lower() == "lumia":
        known = ARCHITECTURE_OPTIONS.keys() | FIELDS.keys()
        unknown = [key for key in from_file if key.startswith("model.") and key not in known]
        for key in unknown:
            _ignore(key, origin)
        from_file = {key: value for key, value in from_file.items() if key not in unknown}
    return from_file | typed | _restored(given, origin)


def _restored(given: dict[str, Any], origin: str) -> dict[str, Any]:
    """Where Lumia would restore its checkpoint, that becomes the base."""
    folder = Path(str(given.get("output.dir") or "")).expanduser()
    named = bool(given.get("output.dir"))
    if named and (folder / "settings.yaml").is_file():  # our own run, which goes on
        return {}
    found: dict[str, Any] = {}
    if named and (folder / CHECKPOINT).is_file():
        # A run needs a folder of its own, and Lumia's files stay as they are.
        found = {"base.path": str(folder / CHECKPOINT), "output.dir": str(folder / "smallforge")}
    if given.get("base.path"):
        return {key: value for key, value in found.items() if key != "base.path"}
    adapts = any(str(given.get(f"lora.{k}")).lower() == "true" for k in ("quantize", "enabled"))
    if not found and (adapts or given.get("base.partial")):
        if Path(CHECKPOINT).is_file():
            found = {"base.path": CHECKPOINT}
        elif repository := given.get("output.hf_repo"):
            found = {"base.path": f"{repository}/{CHECKPOINT}"}
        else:
            raise InputError(
                f"{origin}: QLoRA and cft need trained weights, and there is no {CHECKPOINT} in "
                "the output folder or the working directory. Name the weights as "
                "cft.resume_checkpoint with cft.enabled, or turn qlora and cft off."
            )
    if found and not (named and (folder / "smallforge").exists()):
        log.info("Starting from %s, which Lumia would restore.", found["base.path"])
    return found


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
        flat["training.max_steps"] = steps(given["training.max_steps"])
    if given["data.hf_repo"]:  # a stream has no epochs
        return {"training.max_steps": steps(STREAM_MICRO_BATCHES)} | flat
    return flat | {"training.epochs": given["training.num_train_epochs"]}


def without_ignored_epochs(
    given: dict[str, Any], typed: Container[str], stored_epochs: float | None
) -> dict[str, Any]:
    """Released versions ignored a config's epochs beside `max_steps`, and their runs go on so."""
    if given.get("training.max_steps") and not (stored_epochs or "training.epochs" in typed):
        return {key: value for key, value in given.items() if key != "training.epochs"}
    return given


def _sources(given: dict[str, Any], repository: str | None) -> dict[str, Any]:
    flat: dict[str, Any] = {"output.push": True} if repository else {}
    if given["training.use_cpu"]:
        flat["training.device"] = "cpu"
    if given["data.hf_repo"]:
        flat["data.dataset"] = given["data.hf_repo"]
    if given["cft.enabled"]:
        if checkpoint := given["cft.resume_checkpoint"]:
            is_on_hub = repository and not Path(checkpoint).exists() and checkpoint.count("/") < 2
            flat["base.path"] = f"{repository}/{checkpoint}" if is_on_hub else checkpoint
        flat["base.partial"] = True
        flat["base.reset_embeddings"] = given["cft.reset_embeddings"]
    return flat
