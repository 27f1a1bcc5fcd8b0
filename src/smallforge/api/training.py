"""The Python functions. Each takes the flags of its command as keywords."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from smallforge.config.layering import from_flags, parse_overrides, resolve
from smallforge.config.settings import Settings
from smallforge.publishing.callbacks import publishing_callbacks
from smallforge.runs.custom_code import READY_MODULE, CustomCode
from smallforge.system import downloads
from smallforge.system.disk_cache import as_spec
from smallforge.system.errors import InputError
from smallforge.system.files import refuse_filled, replacing
from smallforge.training import job
from smallforge.training.job import Hooks, Result

if TYPE_CHECKING:
    from torch import nn

    from smallforge.api.loaded_run import Run

PathLike = str | os.PathLike[str]
EpochCallback = Callable[[int, dict[str, list[Any]]], object]


def train(
    dataset: Any = None,
    *,
    model: "str | nn.Module | None" = None,
    trial: Any = None,
    epoch_callback: EpochCallback | None = None,
    trust_code: bool = False,
    started: float | None = None,
    **options: Any,
) -> Result:
    """Train a model, and return its scores and folder.

    `dataset` and `val_dataset` may also be a `datasets.Dataset` or a list of rows. `model` may be
    a ready `nn.Module`, which ends up with the best weights. `set` takes a dict by `section.key`.
    `started` is the `time.monotonic()` from which `max_minutes` counts, by default now.
    """
    hooks = _hooks(model, trust_code, trial, epoch_callback)
    hooks.started = started or time.monotonic()
    settings = settings_of(dataset, model, options)
    if trial is not None and settings.output.dir:
        settings.output.dir = os.path.join(settings.output.dir, f"trial-{trial.number}")
    return job.start(settings, hooks)


def finetune(base: PathLike, dataset: Any = None, **options: Any) -> Result:
    """Like `train`, from a run, a file of weights or a `transformers` model."""
    return train(dataset, base=base, **options)


def resume(
    run: PathLike,
    *,
    model: "nn.Module | None" = None,
    trial: Any = None,
    epoch_callback: EpochCallback | None = None,
    trust_code: bool = False,
    output_dir: PathLike | None = None,
    **options: Any,
) -> Result:
    """Go on with an interrupted run. A run on the Hub is first fetched into `output_dir`."""
    if downloads.names_repository(run):
        run = downloads.fetch_run(str(run), Path(output_dir or Path("runs", Path(run).name)))
    elif output_dir:
        raise InputError(
            "A run resumes in its own folder. Leave --output-dir out, or copy the folder."
        )
    overrides = parse_overrides(options.pop("set", None) or ())
    options |= {name: as_spec(options.get(name)) for name in ("dataset", "val_dataset")}
    return job.resume(
        run, from_flags(options) | overrides, _hooks(model, trust_code, trial, epoch_callback)
    )


def load(
    run: PathLike,
    *,
    device: str = "cpu",
    trust_code: bool = False,
    merge: bool = False,
    model: "nn.Module | None" = None,
) -> "Run":
    """A run's best weights, in eval mode. `RUN/final` or a checkpoint's folder picks others.

    `merge` folds adapters into a plain model. `model` takes the weights of a ready-made module.
    """
    from smallforge.api.loaded_run import Run
    from smallforge.runs.assembly import open_run
    from smallforge.system.machine import pick_device

    trust = CustomCode(trust_code, model)
    loaded = open_run(downloads.local_run(run), pick_device(device), trust)
    return Run(loaded.merged(trust) if merge else loaded)


def prepare(dataset: Any, output_dir: PathLike, **options: Any) -> dict[str, Any]:
    """Write token files that `train` takes as its data set."""
    from smallforge.data.corpus import load_corpus

    destination = refuse_filled(Path(output_dir).expanduser())
    corpus = load_corpus(settings_of(dataset, None, options).data)
    if corpus.kind != "text" or corpus.folder is None:
        raise InputError(
            "prepare is for running text. Give this data to train or finetune as it is."
        )
    with replacing(destination.absolute()) as partial:
        shutil.copytree(corpus.folder, partial)
    return {
        "output_dir": str(destination),
        "train_tokens": len(corpus.train.ids),
        "val_tokens": len(corpus.val.ids),
        "vocab_size": corpus.vocabulary.size,
        "dtype": corpus.train.ids.dtype.name,
    }


def settings_of(dataset: Any, model: "str | nn.Module | None", options: dict[str, Any]) -> Settings:
    name = model if isinstance(model, str | None) else READY_MODULE + type(model).__name__
    specs = {"dataset": as_spec(dataset), "val_dataset": as_spec(options.get("val_dataset"))}
    return resolve(options | specs | {"model": name})


def _hooks(
    model: "str | nn.Module | None",
    trust_code: bool,
    trial: Any,
    epoch_callback: EpochCallback | None,
) -> Hooks:
    trust = CustomCode(trust_code, None if isinstance(model, str) else model)
    return Hooks(
        trust,
        check=_refuse_leak,
        callbacks=publishing_callbacks,
        epoch_callback=epoch_callback,
        trial=trial,
    )


def _refuse_leak(*arguments: Any) -> None:
    from smallforge.experiments.checks import refuse_leak

    refuse_leak(*arguments)
