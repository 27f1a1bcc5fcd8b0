"""The Python functions that make and open runs."""

import os
import shutil
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from smallforge.config.layering import from_flags, parse_overrides, resolve
from smallforge.config.paths import absolute
from smallforge.config.request import Request
from smallforge.data.readers.in_memory import as_spec
from smallforge.jobs import job
from smallforge.jobs.hooks import EpochCallback, Hooks
from smallforge.jobs.result import Result
from smallforge.publishing.callbacks import publishing_callbacks
from smallforge.publishing.export.limits import export_limit
from smallforge.runs.custom_code import READY_MODULE, CustomCode
from smallforge.runs.folder import RunFolder
from smallforge.runs.outputs import Destination
from smallforge.system import downloads
from smallforge.system.clock import awake_at
from smallforge.system.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from smallforge.api.keywords import (
        FinetuneOptions,
        PrepareOptions,
        ResumeOptions,
        TrainArguments,
        TrainOptions,
    )
    from smallforge.api.loaded_run import Run
    from smallforge.config.plan import RunPlan

PathLike = str | os.PathLike[str]


@overload
def train(
    dataset: Any = None,
    *,
    dry_run: Literal[False] = False,
    preview: Literal[False] = False,
    **options: "Unpack[TrainArguments]",
) -> Result: ...
@overload
def train(
    dataset: Any = None,
    *,
    dry_run: Literal[True],
    preview: Literal[False] = False,
    **options: "Unpack[TrainArguments]",
) -> "RunPlan": ...
@overload
def train(
    dataset: Any = None,
    *,
    dry_run: bool = False,
    preview: Literal[True],
    **options: "Unpack[TrainArguments]",
) -> str: ...
@overload
def train(
    dataset: Any = None,
    *,
    dry_run: bool = False,
    preview: bool = False,
    **options: "Unpack[TrainArguments]",
) -> Any: ...
def train(
    dataset: Any = None,
    *,
    model: "str | nn.Module | None" = None,
    trial: Any = None,
    epoch_callback: EpochCallback | None = None,
    trust_code: bool = False,
    started: float | None = None,
    dry_run: bool = False,
    preview: bool = False,
    overview: bool = False,
    **options: "Unpack[TrainOptions]",
) -> Any:
    """Train a model from scratch, and save it in a run folder.

    Args:
        dataset: A file, folder, glob, built-in name or Hub data set. It may also be a DataFrame, a
            `datasets.Dataset`, a list of rows, rows or a `DataLoader` of `input_ids`, or a list of
            paths and tables to `mix`. `val_dataset` takes the same forms.
        model: An architecture's name, `FILE.py:Class`, or a `transformers` type or config. It may
            also be a ready `nn.Module`, which ends up with the best weights. The default is `gpt`.
        trial: An Optuna trial. Each evaluation is reported to it, and its pruner may end the run.
        epoch_callback: A function that is called as `epoch_callback(epoch, history)` after each
            epoch. `history` is like that of `Result`.
        trust_code: True runs the Python code that a stored run or config names.
        started: The `time.monotonic()` from which `max_minutes` counts. By default it is now.
        dry_run: True returns the plan instead of carrying it out.
        preview: True returns a few examples as they would be trained on, and trains nothing.
        overview: True also scores the baselines and writes the sample that the command shows, as
            `Result.overview`.
        **options: The other flags of `smallforge train`, as keywords.

    Returns:
        A `Result` with the scores and the run folder. With `dry_run` it is the `RunPlan`, and with
        `preview` it is a string.

    Raises:
        InputError: A setting or a file cannot be used as it is.
        Interrupted: A signal stopped the run. It was saved, and `resume` continues it.

    Example:
        result = smallforge.train("notes.txt", max_minutes=5, output_dir="runs/notes")
        print(result.best_val_loss)
    """
    hooks = _hooks(model, trust_code, trial, epoch_callback, started, overview)
    request = settings_of(dataset, model, options, trust_code)
    if trial is not None and request.output.dir:
        request = request.replace({"output.dir": _trial_folder(request, trial.number)})
    if epoch_callback:
        request = request.replace({"evaluation.each_epoch": True})
    if dry_run or preview:
        from smallforge.jobs import dry_runs

        return (dry_runs.preview if preview else dry_runs.plan)(absolute(request), hooks)
    return job.start(request, hooks)


@overload
def finetune(
    base: PathLike,
    dataset: Any = None,
    *,
    dry_run: Literal[False] = False,
    preview: Literal[False] = False,
    **options: "Unpack[FinetuneOptions]",
) -> Result: ...
@overload
def finetune(
    base: PathLike,
    dataset: Any = None,
    *,
    dry_run: Literal[True],
    preview: Literal[False] = False,
    **options: "Unpack[FinetuneOptions]",
) -> "RunPlan": ...
@overload
def finetune(
    base: PathLike,
    dataset: Any = None,
    *,
    dry_run: bool = False,
    preview: Literal[True],
    **options: "Unpack[FinetuneOptions]",
) -> str: ...
@overload
def finetune(
    base: PathLike,
    dataset: Any = None,
    *,
    dry_run: bool = False,
    preview: bool = False,
    **options: "Unpack[FinetuneOptions]",
) -> Any: ...
def finetune(
    base: PathLike,
    dataset: Any = None,
    *,
    dry_run: bool = False,
    preview: bool = False,
    **options: "Unpack[FinetuneOptions]",
) -> Any:
    """Train a pretrained model or an earlier run on your data, in a new run folder.

    Args:
        base: The model to start from: a run, a file of weights or a Hugging Face model.
        dataset: The data, in any form that `train` takes.
        dry_run: True returns the plan instead of carrying it out.
        preview: True returns a few examples as they would be trained on, and trains nothing.
        **options: The other arguments of `train`, and the flags that `smallforge finetune` adds,
            such as `lora`.

    Returns:
        A `Result` with the scores and the run folder. With `dry_run` it is the `RunPlan`, and with
        `preview` it is a string.

    Example:
        base = "HuggingFaceTB/SmolLM2-135M-Instruct"
        smallforge.finetune(base, "chats.jsonl", lora=True, output_dir="runs/chat")
    """
    keywords: dict[str, Any] = {"base": base, **options}
    return train(dataset, dry_run=dry_run, preview=preview, **keywords)


def resume(
    run: PathLike,
    *,
    model: "nn.Module | None" = None,
    trial: Any = None,
    epoch_callback: EpochCallback | None = None,
    trust_code: bool = False,
    output_dir: PathLike | None = None,
    started: float | None = None,
    overview: bool = False,
    **options: "Unpack[ResumeOptions]",
) -> Result:
    """Continue a run that was interrupted, or train a finished one for longer.

    Args:
        run: A run folder, or its name on the Hugging Face Hub.
        model: The module to load the weights into, if the run was given a ready `nn.Module`.
        trial: An Optuna trial. Each evaluation is reported to it, and its pruner may end the run.
        epoch_callback: A function that is called as `epoch_callback(epoch, history)` after each
            epoch. `history` is like that of `Result`.
        trust_code: True runs the Python code that a stored run or config names.
        output_dir: The folder to fetch a run on the Hub into. Any other run resumes in its own
            folder.
        started: The `time.monotonic()` from which `max_minutes` counts. By default it is now.
        overview: True also scores the baselines and writes the sample that the command shows, as
            `Result.overview`.
        **options: The other flags of `smallforge resume`, as keywords. `max_minutes` adds that much
            time, while `max_steps`, `max_tokens` and `epochs` set a new total.

    Returns:
        A `Result` for the whole run.

    Example:
        smallforge.resume("runs/notes")
        smallforge.resume("runs/notes", max_minutes=5)
    """
    if downloads.names_repository(run):
        place = RunFolder(output_dir or Path("runs", Path(run).name))
        if place.record_file.exists():
            job.refuse_another_run(place, str(run))
        else:
            Destination.new_folder(place.path)
        run = downloads.fetch_run(str(run), place.path)
    elif output_dir:
        raise InputError(
            "A run resumes in its own folder. Leave --output-dir out, or copy the folder."
        )
    overrides = parse_overrides(options.pop("set", None) or ())
    specs = {name: as_spec(options.get(name)) for name in ("dataset", "val_dataset")}
    return job.resume(
        run,
        from_flags({**options, **specs}) | overrides,
        _hooks(model, trust_code, trial, epoch_callback, started, overview),
    )


def load(
    run: PathLike,
    *,
    device: str = "cpu",
    trust_code: bool = False,
    merge: bool = False,
    model: "str | nn.Module | None" = None,
    size: str | None = None,
    tokenizer: PathLike | None = None,
    set: Mapping[str, Any] | Iterable[str] | None = None,
) -> "Run":
    """Load a trained model, in evaluation mode.

    A run gives its best weights. For other weights, name `RUN/final` or a checkpoint's folder.

    Args:
        run: A run, an export or a Hugging Face model, on disk or on the Hub. It may also be a
            checkpoint file that another script saved.
        device: One of `cpu`, `cuda`, `cuda:N`, `mps` and `auto`.
        trust_code: True runs the Python code that a stored run or config names.
        merge: True folds LoRA adapters into a plain model.
        model: The module to load the weights into, if the run was given a ready `nn.Module`. For
            another script's checkpoint, it may also name the class that saved it.
        size: For another script's checkpoint, the size of the model.
        tokenizer: For another script's checkpoint, its tokenizer.
        set: For another script's checkpoint, further settings by their full names.

    Returns:
        A `Run`, which generates, chats, translates and evaluates.

    Example:
        print(smallforge.load("runs/notes").generate("The garden"))
        smallforge.load("ckpt.pt", model="model.py:GPT", tokenizer="gpt2", set={"model.n_layer": 6})
    """
    from smallforge.api.loaded_run import open_model
    from smallforge.runs.loading.foreign import is_foreign_checkpoint, refuse_description
    from smallforge.system.accelerator import pick_device

    if is_foreign_checkpoint(file := Path(run).expanduser()):
        from smallforge.api.checkpoint_files import load_checkpoint_file

        described = resolve(
            {"model": _name_of(model), "size": size, "tokenizer": tokenizer, "set": set}
        )
        module = None if isinstance(model, str) else model
        return load_checkpoint_file(file, pick_device(device), described, module)
    if isinstance(model, str) or size or tokenizer or set:
        raise refuse_description(run)
    return open_model(run, pick_device(device), CustomCode(trust_code, model), merge)


def prepare(
    dataset: Any, output_dir: PathLike, **options: "Unpack[PrepareOptions]"
) -> dict[str, Any]:
    """Tokenise running text once, into a folder that `train` takes as its data set.

    Args:
        dataset: One data set of text, in any form that `train` takes.
        output_dir: A new folder for the token files.
        **options: The other flags of `smallforge prepare`, as keywords.

    Returns:
        A dict with `output_dir`, `train_tokens`, `val_tokens`, `vocab_size` and `dtype`.

    Example:
        smallforge.prepare("notes.txt", "tokens", tokenizer="bpe:4096")
        smallforge.train("tokens", max_steps=100)
    """
    from smallforge.planning.rules.corpus import load_corpus

    output = Destination.new_folder(output_dir)
    # It builds no model, so code that a config names is never run.
    data = settings_of(dataset, None, options, trust_code=True).data
    if max(len(data.datasets), len(data.val_datasets)) > 1:
        raise InputError(
            "prepare takes one --dataset. Prepare the first, and the others with its folder as "
            "--tokenizer; train can then mix the folders."
        )
    corpus = load_corpus(data)
    if corpus.kind != "text" or corpus.folder is None:
        raise InputError(
            "prepare is for running text. Give this data to train or finetune as it is."
        )
    with output.writing() as partial:
        shutil.copytree(corpus.folder, partial)
    return {
        "output_dir": str(output.path),
        "train_tokens": len(corpus.train.ids),
        "val_tokens": len(corpus.val.ids),
        "vocab_size": corpus.vocabulary.size,
        "dtype": corpus.train.ids.dtype.name,
    }


def settings_of(
    dataset: Any,
    model: "str | nn.Module | None",
    options: Mapping[str, Any],
    trust_code: bool = False,
) -> Request:
    specs = {"dataset": as_spec(dataset), "val_dataset": as_spec(options.get("val_dataset"))}
    return resolve({**options, **specs, "model": _name_of(model)}, trust_code)


def _name_of(model: "str | nn.Module | None") -> str | None:
    return model if isinstance(model, str | None) else READY_MODULE + type(model).__name__


def _trial_folder(request: Request, number: int) -> str:
    """`trial-N`, or `trial-N-2` and so on if an earlier study has left a run of that name."""
    first = os.path.join(request.output.dir or "", f"trial-{number}")
    names = (first if n == 1 else f"{first}-{n}" for n in count(1))
    return next(n for n in names if request.output.auto_resume or not RunFolder(n).holds_run)


def _hooks(
    model: "str | nn.Module | None",
    trust_code: bool,
    trial: Any,
    epoch_callback: EpochCallback | None,
    started: float | None,
    overview: bool,
) -> Hooks:
    return Hooks(
        CustomCode(trust_code, None if isinstance(model, str) else model),
        awake_at(started),
        check=_refuse_leak,
        callbacks=publishing_callbacks,
        epoch_callback=epoch_callback,
        trial=trial,
        overview=overview,
        export_limit=export_limit,
    )


def _refuse_leak(*arguments: Any) -> None:
    from smallforge.experiments.check.checks import refuse_leak

    refuse_leak(*arguments)
