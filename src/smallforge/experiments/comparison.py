"""Which model is better, and is the difference real?"""

import math
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import xxhash

from smallforge.config.settings import Settings
from smallforge.data.corpus import load_corpus
from smallforge.data.examples import examples_of
from smallforge.data.stored import Corpus
from smallforge.experiments import statistics
from smallforge.experiments.checks import causality
from smallforge.experiments.entrants import Entrant, match_sizes, parse_entrant
from smallforge.models.footprint import BYTES_PER_PARAMETER
from smallforge.models.registry import is_own
from smallforge.runs.custom_code import CustomCode
from smallforge.runs.folder import RunFolder
from smallforge.system.console import duration, log, quietly
from smallforge.system.errors import InputError
from smallforge.system.files import read_json, write_json
from smallforge.system.machine import Machine
from smallforge.training import defaults, job
from smallforge.training.callbacks import Diverged
from smallforge.training.job import Hooks, Result
from smallforge.training.objective import Objective
from smallforge.training.running import summarise
from smallforge.training.speed import measure_speed

RESULTS = "comparison.json"
_RATE_STEP = 2.5


def compare(
    labels: list[str], settings: Settings, seeds: int, rate_trials: int, trust_code: bool
) -> dict[str, Any]:
    if len(labels) < 2 or seeds < 1 or rate_trials < 1:
        raise InputError("Name at least two models, and give --seeds and --lr-trials of 1 or more.")
    job.make_absolute(settings)
    request = {"models": labels, "seeds": seeds, "lr_trials": rate_trials}
    request |= {
        "settings": {k: v for k, v in settings.flat(given_only=True).items() if k != "output.dir"}
    }
    entrants = [parse_entrant(label, _shared(settings), trust_code) for label in labels]
    if (size := settings.model.size) and not any(e.settings.model.size == size for e in entrants):
        raise InputError(f"No entrant has the size {size}. `smallforge models` lists the sizes.")
    for entrant in entrants:
        defaults.check_task(entrant.settings)
    machine = Machine.pick(settings.training.device, settings.training.precision)
    corpus = load_corpus(
        settings.data, enough=lambda source: defaults.enough_bytes(settings, source, machine)
    )
    request["data"] = corpus.fingerprint
    name = f"compare-{xxhash.xxh32_hexdigest(repr(request).encode())}"
    folder = RunFolder(settings.output.dir or Path("runs", name))
    _claim(folder, request)
    with folder.locked():
        for entrant in entrants:
            entrant.settings.data = settings.data
            defaults.fill_shape(entrant.settings, corpus, None)
            entrant.settings.training.seq_len = entrants[0].settings.training.seq_len
        match_sizes(entrants, corpus.vocabulary)
        results = [_examine(entrant, corpus, machine) for entrant in entrants]
        sound = [
            (e, r) for e, r in zip(entrants, results, strict=True) if r["verdict"] != "unsound"
        ]
        runs = seeds + (rate_trials if rate_trials > 1 else 0)
        seconds = runs * sum(result.pop("seconds_a_run") for _, result in sound)
        log.info(
            "%d runs in %s, about %s in all. The same command goes on after a break.",
            runs * len(sound),
            folder.path,
            duration(seconds),
        )
        centre = _central_rate(entrants[0], corpus)
        rates = [
            float(f"{centre * _RATE_STEP ** (n - (rate_trials - 1) / 2):.3g}")
            for n in range(rate_trials)
        ]
        for index, (entrant, result) in enumerate(zip(entrants, results, strict=True)):
            if result["verdict"] != "unsound":
                result |= _contest(entrant, folder.path / f"entrant-{index + 1}", rates, seeds)
        _judge([result for _, result in sound])
        outcome = {"output_dir": str(folder.path), "results": results, **request}
        write_json(folder.path / RESULTS, outcome)
    return outcome


def _shared(settings: Settings) -> Settings:
    """Nothing is left for a time budget to choose differently for each entrant."""
    shared = settings.model_copy(deep=True)
    shared.training.fill(
        batch_size=shared.training.batch_size, precision=shared.training.precision, allow_leak=True
    )
    shared.optimizer.fill(hold_ratio=0.0)
    shared.evaluation.fill(every=0, max_tokens=None)
    shared.output.fill(keep_last=1)
    return shared


def _claim(folder: RunFolder, request: dict[str, Any]) -> None:
    file = folder.path / "request.json"
    if not file.is_file():
        folder.refuse_occupied()
        write_json(file, request)
    elif changed := [key for key, value in read_json(file).items() if request.get(key) != value]:
        raise InputError(
            f"{folder.path} holds a comparison with other {' and '.join(changed)}. "
            "Choose another --output-dir."
        )


def _examine(entrant: Entrant, corpus: Corpus, machine: Machine) -> dict[str, Any]:
    subject, settings = entrant.subject(corpus.vocabulary), entrant.settings
    result: dict[str, Any] = {
        "model": entrant.label,
        "mean": None,
        "interval": None,
        "verdict": "inconclusive",
    }
    result["parameters"] = entrant.parameters(corpus.vocabulary)
    if (finding := causality(subject)).status == "fail":
        log.warning("%s is unsound, and is not trained. %s", entrant.label, finding.detail)
        return result | {"verdict": "unsound", "detail": finding.detail}
    model = subject.copy().to(machine.device).train()
    train, val = (
        examples_of(corpus, side, settings.data, settings.training.seq_len)
        for side in ("train", "val")
    )
    speed = measure_speed(model, train, corpus.vocabulary, settings, machine, 60)
    by_steps = (
        defaults.expected_steps(settings, train, settings.training.grad_accum) * speed.step_seconds
    )
    seconds = min(
        by_steps + speed.evaluation_seconds(val.tokens // 2),
        60 * (settings.training.max_minutes or math.inf),
    )
    kept: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    batch = train.collate(train.step_keys(0, settings.training, 1)).to(machine.device)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), machine.autocast():
        Objective(model, corpus.vocabulary.size, 0)(batch, None, False)
    for weight in model.parameters():
        kept[weight.untyped_storage().data_ptr()] = weight.numel() * BYTES_PER_PARAMETER
    return result | {"memory_bytes": sum(kept.values()), "seconds_a_run": seconds}


def _central_rate(first: Entrant, corpus: Corpus) -> float:
    settings = first.settings.model_copy(deep=True)
    defaults.fill_optimizer(settings, first.subject(corpus.vocabulary).copy(), None)
    return settings.optimizer.lr


def _contest(entrant: Entrant, folder: Path, rates: list[float], seeds: int) -> dict[str, Any]:
    """The rate is chosen on one half of the validation text, and the other half is reported."""
    first_seed, tried = entrant.settings.training.seed, {}
    for rate in rates if len(rates) > 1 else ():
        run = _run(entrant, folder / f"lr-{rate}", rate, first_seed + seeds, "first_half")
        tried[rate] = run.val_loss if run and run.val_loss is not None else math.inf
    rate = min(tried, key=tried.__getitem__, default=rates[0])
    runs = [
        _run(entrant, folder / f"seed-{n}", rate, n, "second_half")
        for n in range(first_seed, first_seed + seeds)
    ]
    good = [run for run in runs if run and run.val_loss is not None]
    found: dict[str, Any] = {
        "lr": rate,
        "lr_at_edge": len(rates) > 2 and rate in (rates[0], rates[-1]),
    }
    if len(good) < seeds:
        return found | {"detail": f"{seeds - len(good)} of its {seeds} runs diverged."}
    losses = [run.val_loss or 0.0 for run in good]
    speed = fmean(run.tokens_per_second for run in good)
    return found | {
        "losses": losses,
        "mean": fmean(losses),
        "interval": statistics.interval(losses),
        "tokens_per_second": speed,
    }


def _run(entrant: Entrant, path: Path, rate: float, seed: int, part: Any) -> Result | None:
    folder, settings = RunFolder(path), entrant.settings.model_copy(deep=True)
    settings.optimizer.lr, settings.training.seed, settings.evaluation.part = rate, seed, part
    settings.output.dir = str(path)
    if folder.final.is_file():
        return summarise(folder, settings.training.seq_len, folder.read_record())
    started, hooks = time.monotonic(), Hooks(CustomCode(code=is_own(settings.model.name)))
    try:
        with quietly():
            result = job.resume(path, {}, hooks) if folder.holds_run else job.start(settings, hooks)
    except Diverged:
        log.warning("%s diverged at the rate %s.", entrant.label, rate)
        return None
    log.info(
        "%s, %s: loss %s in %s",
        entrant.label,
        path.name,
        result.val_loss,
        duration(time.monotonic() - started),
    )
    return result


def _judge(results: list[dict[str, Any]]) -> None:
    """Against the first entrant, or if that is unsound or diverged, the first that is not."""
    if scored := [result for result in results if result["mean"] is not None]:
        found = statistics.verdicts(
            scored[0]["losses"], [result["losses"] for result in scored[1:]]
        )
        for result, verdict in zip(scored, ["baseline", *found], strict=True):
            result["verdict"] = verdict
