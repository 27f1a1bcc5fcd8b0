"""Which model is better, and is the difference real?"""

import math
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import xxhash

from smallforge.config.paths import absolute
from smallforge.config.plan import RunPlan
from smallforge.config.request import Request, under
from smallforge.experiments import statistics
from smallforge.experiments.checks import causality
from smallforge.experiments.entrants import Entrant, match_sizes, parse_entrant
from smallforge.jobs import job
from smallforge.jobs.hooks import Hooks
from smallforge.jobs.result import Result, summarise
from smallforge.models.footprint import BYTES_PER_PARAMETER
from smallforge.models.language_model import LanguageModel
from smallforge.planning import defaults, refusals
from smallforge.planning.estimates import width_of
from smallforge.planning.facts import Facts
from smallforge.planning.planner import Planner, gather_facts
from smallforge.planning.timing import measure_speed
from smallforge.runs.custom_code import CustomCode
from smallforge.runs.folder import RunFolder
from smallforge.runs.own_data import read_alike
from smallforge.system.console import duration, log, quietly
from smallforge.system.errors import InputError
from smallforge.system.files import read_json, write_json
from smallforge.system.machine import Machine
from smallforge.training.callbacks import Diverged

RESULTS = "comparison.json"
_RATE_STEP = 2.5


def compare(
    labels: list[str], settings: Request, seeds: int, rate_trials: int, trust_code: bool
) -> dict[str, Any]:
    if len(labels) < 2 or seeds < 1 or rate_trials < 1:
        raise InputError("Name at least two models, and give --seeds and --lr-trials of 1 or more.")
    settings = absolute(settings)
    request = {"models": labels, "seeds": seeds, "lr_trials": rate_trials}
    request |= {"settings": settings.without("output.dir").flat(given_only=True)}
    if named := settings.output.dir:
        settings = read_alike(settings, RunFolder(named).path.glob("entrant-*/*"))
    entrants = [parse_entrant(label, _shared(settings), trust_code) for label in labels]
    if (size := settings.model.size) and not any(e.request.model.size == size for e in entrants):
        raise InputError(f"No entrant has the size {size}. `smallforge models` lists the sizes.")
    for entrant in entrants:
        refusals.refuse_before_reading(entrant.request, entrant.spec)
    machine = Machine.pick(settings.training.device, settings.training.precision)
    first, facts = gather_facts(entrants[0].request, machine, CustomCode())
    request["data"] = facts.corpus.fingerprint
    name = f"compare-{xxhash.xxh32_hexdigest(repr(request).encode())}"
    folder = RunFolder(settings.output.dir or Path("runs", name))
    _claim(folder, request)
    with folder.locked():
        entrants = match_sizes([_alike(e, first, facts) for e in entrants], facts.corpus.vocabulary)
        results = [_screen(entrant, facts) for entrant in entrants]
        sound = [index for index, result in enumerate(results) if result["verdict"] != "unsound"]
        plans, seconds = {}, 0.0
        for index in sound:
            plans[index], results[index]["memory_bytes"], each = _plan(
                entrants[index], facts, machine
            )
            seconds += each
        runs = seeds + (rate_trials if rate_trials > 1 else 0)
        log.info(
            "%d runs in %s, about %s in all. The same command goes on after a break.",
            runs * len(sound),
            folder.path,
            duration(runs * seconds),
        )
        centre = _central_rate(entrants[0], facts)
        rates = [
            float(f"{centre * _RATE_STEP ** (n - (rate_trials - 1) / 2):.3g}")
            for n in range(rate_trials)
        ]
        for index, plan in plans.items():
            planned = replace(entrants[index], request=plan.settings)
            results[index] |= _contest(planned, folder.path / f"entrant-{index + 1}", rates, seeds)
        _judge([results[index] for index in sound])
        outcome = {"output_dir": str(folder.path), "results": results, **request}
        write_json(folder.path / RESULTS, outcome)
    return outcome


def _shared(settings: Request) -> Request:
    """Nothing is left for a time budget to choose differently for each entrant."""
    training = settings.training
    return settings.add(
        "default",
        under("training", batch_size=training.batch_size, precision=training.precision)
        | {"training.sampled_tokens": 0}
        | under("evaluation", every=0, max_tokens=None)
        | {"training.allow_leak": True, "optimizer.hold_ratio": 0.0, "output.keep_last": 1},
    )


def _alike(entrant: Entrant, first: Request, facts: Facts) -> Entrant:
    """With the first entrant's text and length of rows."""
    same = {"data.max_bytes": first.data.max_bytes, "training.seq_len": first.training.seq_len}
    draft = defaults.choose_lengths(
        entrant.request.replace(same), replace(facts, spec=entrant.spec)
    )
    return replace(entrant, request=draft)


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


def _screen(entrant: Entrant, facts: Facts) -> dict[str, Any]:
    vocabulary = facts.corpus.vocabulary
    result = {"model": entrant.label, "mean": None, "interval": None, "verdict": "inconclusive"}
    counted: dict[str, Any] = result | {"parameters": entrant.parameters(vocabulary)}
    if (finding := causality(entrant.subject(vocabulary))).status == "fail":
        log.warning("%s is unsound, and is not trained. %s", entrant.label, finding.detail)
        return counted | {"verdict": "unsound", "detail": finding.detail}
    return counted


def _plan(entrant: Entrant, facts: Facts, machine: Machine) -> tuple[RunPlan, int, float]:
    """The plan that all its runs follow, and the memory and the seconds that one takes."""
    facts = replace(facts, spec=entrant.spec)
    # The shape is the one that was counted and checked, and is not for a time budget to choose.
    shape = entrant.spec.spelled_out(entrant.request, facts.corpus.vocabulary.size)
    draft = entrant.request.add("default", under("model", **shape))
    refusals.refuse_mismatches(draft, facts)
    plan, (model, _) = Planner(facts, machine).plan(draft)
    if minutes := draft.training.max_minutes:
        seconds = 60 * minutes
    else:
        speed = measure_speed(model, plan.settings, facts, machine, 60)
        scoring = speed.evaluation_seconds(facts.examples(draft, "val").tokens // 2)
        seconds = plan.estimates.steps * speed.step_seconds + scoring
    return plan, _weigh(model.train(), plan.settings, facts, machine), seconds


def _weigh(model: LanguageModel, settings: Request, facts: Facts, machine: Machine) -> int:
    """The weights with their training state, and what a micro-batch keeps for its gradients."""
    kept: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    train = facts.examples(settings)
    batch = train.collate(train.step_keys(0, settings.training, 1)).to(machine.device)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), machine.autocast():
        facts.task.objective(model, facts.corpus.vocabulary, settings)(batch, None, False)
    for weight in model.parameters():
        kept[weight.untyped_storage().data_ptr()] = weight.numel() * BYTES_PER_PARAMETER
    return sum(kept.values())


def _central_rate(first: Entrant, facts: Facts) -> float:
    width = width_of(first.subject(facts.corpus.vocabulary).copy())
    return defaults.choose_optimizer(first.request, first.spec, width).optimizer.lr


def _contest(entrant: Entrant, folder: Path, rates: list[float], seeds: int) -> dict[str, Any]:
    """The rate is chosen on one half of the validation text, and the other half is reported."""
    first_seed, tried = entrant.request.training.seed, {}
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
    folder = RunFolder(path)
    if folder.final.is_file():
        return summarise(folder)
    own = {"optimizer.lr": rate, "training.seed": seed, "evaluation.part": part}
    settings = entrant.request.replace(own | {"output.dir": str(path)}, "given")
    started, hooks = time.monotonic(), Hooks(CustomCode(named=settings.model.name))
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
