"""Trains several models under equal conditions, and tests whether their losses really differ."""

import math
from collections.abc import Sequence
from typing import Any

from smallforge.config import effects
from smallforge.config.layering import LIMITS
from smallforge.config.paths import absolute
from smallforge.config.request import Request
from smallforge.evaluation.bigram import bigram_loss
from smallforge.experiments.compare import cautions, contrast, folders, lr_search, scaling
from smallforge.experiments.compare.conditions import Conditions, Scoring, choose_scoring
from smallforge.experiments.compare.entrant_runs import ComparisonRules, EntrantRuns
from smallforge.experiments.compare.entrants import Entrant, parse_lineup
from smallforge.experiments.compare.groups import SizeGroup
from smallforge.experiments.compare.matching import MATCHES, RESIZING
from smallforge.models.ngram.switch import without_redundant_switch
from smallforge.planning.facts import Facts
from smallforge.planning.rules import refusals
from smallforge.planning.rules.experiments import for_comparison
from smallforge.planning.rules.situation import run_situation
from smallforge.runs.folder import RunFolder
from smallforge.runs.loading.training_data import read_alike
from smallforge.system.accelerator import Accelerator
from smallforge.system.console import duration, each_warning_once, log
from smallforge.system.errors import InputError
from smallforge.system.files import write_json

RESULTS = "comparison.json"
_MOST_TOKENS_PER_PARAMETER = 1_000_000


@each_warning_once()
def compare(
    labels: list[str],
    settings: Request,
    seeds: int,
    lr_trials: int,
    trust_code: bool,
    sizes: Sequence[str] = (),
    match: str | None = None,
    tokens_per_parameter: float | None = None,
) -> dict[str, Any]:
    if len(labels) < (1 if len(sizes) > 1 else 2) or seeds < 1 or lr_trials < 1:
        raise InputError(
            "Name at least two models, or one with several --sizes, and give --seeds and "
            "--lr-trials of 1 or more."
        )
    typed, settings = settings, absolute(settings).with_typed({})  # no entrant speaks for all
    request: dict[str, Any] = {"models": labels, "seeds": seeds, "lr_trials": lr_trials}
    request |= {
        "settings": without_redundant_switch(settings.without("output.dir").flat(given_only=True))
    }
    optional = {"sizes": list(sizes), "match": match, "tokens_per_parameter": tokens_per_parameter}
    request |= {key: value for key, value in optional.items() if value}
    accelerator = Accelerator.pick(settings.training.device, settings.training.precision)
    each_size: Sequence[str | None] = sizes or (None,)
    for candidate in folders.candidate_folders(settings.output.dir, request):
        alike = read_alike(settings, candidate.glob("entrant-*/*")) if candidate else settings
        shared, version = for_comparison(alike), folders.format_of(candidate)
        released, resizes = version < folders.FORMAT, match in RESIZING
        lineups = [
            parse_lineup(labels, shared, size, trust_code, released, resizes) for size in each_size
        ]
        entrants = [each for lineup in lineups for each in lineup.entrants]
        _refuse_budgets(settings, entrants, match, tokens_per_parameter)
        for entrant in entrants:
            refusals.refuse_before_reading(entrant.request.replace(entrant.own), entrant.spec)
        conditions = Conditions.of(entrants[0], accelerator)
        for entrant in entrants:
            conditions.facts_of(entrant)
        request["data"] = conditions.fingerprint
        if candidate is None or settings.output.dir or candidate == folders.default_folder(request):
            break
    folder = RunFolder(candidate or folders.default_folder(request))
    folders.refuse_other_files(folder)  # before each entrant is checked, which can take long
    groups = [
        SizeGroup.planned(each, folder.path, conditions, version, match, tokens_per_parameter)
        for each in lineups
    ]
    groups.sort(key=lambda group: group.results[0]["parameters"])
    planned = [runs for group in groups for runs in group.runs_by_entrant.values()]
    plans = [(runs.settings, runs.facts) for runs in planned]
    plans = plans or [(conditions.first, conditions.facts)]
    scoring = choose_scoring(plans)
    original = folders.open_comparison(folder, request)
    with folder.locked():
        rules = _rules(conditions.first, seeds, original, scoring)
        for group in groups:
            contrast.announce(group.results)
        same_tokens = match != "flops" and not any(s.training.max_minutes for s, _ in plans)
        warnings = _warn([w for g in groups for w in cautions.of_setup(g.results, same_tokens)])
        warnings += _warn(cautions.of_epochs(planned) if tokens_per_parameter else [])
        situations = [run_situation(runs.settings, runs.facts) for runs in planned]
        effects.warn(effects.unused_settings(typed, *situations, command="compare"))
        if released and settings.model.options:
            log.warning(
                "This comparison began when --set model.KEY skipped llama, the translator and "
                "custom models, and goes on so. To reach them, choose a new --output-dir."
            )
        _announce(planned, rules, folder)
        bigram = _bigram(*plans[0], scoring)
        for group in groups:
            group.train(rules)
            too_small = _warn(cautions.of_budget(group.results, bigram))
            group.judge(with_verdicts=not too_small)
            warnings += too_small + _warn(cautions.of_learning_rates(group.results))
        results = [result for group in groups for result in group.results]
        curves = scaling.fit_curves(results)
        warnings += _warn(cautions.of_trends(groups[0].results, groups[-1].results))
        warnings += _warn(scaling.cautions(curves))
        outcome = {
            "output_dir": str(folder.path),
            "results": results,
            "compared_by": scoring.by,
            "scaling": curves,
            "warnings": warnings,
            "validation": scoring.text,
            "bigram_loss": bigram,
            **request,
        }
        write_json(folder.path / RESULTS, outcome)
    return outcome


def _refuse_budgets(
    settings: Request, entrants: list[Entrant], match: str | None, per_parameter: float | None
) -> None:
    """Refuse two ways of saying how long the runs are."""
    if match is not None and match not in MATCHES:
        raise InputError(f"--match is one of {', '.join(MATCHES)}, and not {match}.")
    if per_parameter is not None and not 0 < per_parameter <= _MOST_TOKENS_PER_PARAMETER:
        raise InputError(
            f"--tokens-per-parameter must be above 0 and at most {_MOST_TOKENS_PER_PARAMETER:,}."
        )
    values = settings.flat()
    shared = [key for key in LIMITS if values[key] and settings.source(key) == "given"]
    own = [key for entrant in entrants for key in LIMITS if key in entrant.own]
    if per_parameter and shared + own:
        raise InputError(f"--tokens-per-parameter sets the length. Leave out {(shared + own)[0]}.")
    if match == "time" and (shared != ["training.max_minutes"] or own):
        raise InputError("--match time needs --max-minutes for each run, and no other length.")
    if match == "flops" and (settings.training.max_minutes or own):
        raise InputError(
            "--match flops sets each entrant's length from the first one's. Give that with "
            "--max-steps, --max-tokens, --epochs or --tokens-per-parameter."
        )


def _rules(
    first: Request, seeds: int, original: dict[str, Any], scoring: Scoring
) -> ComparisonRules:
    start, is_format_1 = first.training.seed, "format" not in original
    search_seed = start + original["seeds"]  # It selects the learning rate, so is not reported.
    return ComparisonRules(
        [seed for seed in range(start, start + seeds + 1) if seed != search_seed][:seeds],
        search_seed,
        original["lr_trials"],
        0 if is_format_1 else lr_search.EXTRA_TRIALS,
        not is_format_1,
        scoring.part,
        scoring.by,
    )


def _warn(lines: list[str]) -> list[str]:
    for line in lines:
        log.warning("%s", line)
    return lines


def _announce(planned: list[EntrantRuns], rules: ComparisonRules, folder: RunFolder) -> None:
    lr_runs = rules.lr_trials if rules.lr_trials > 1 else 0
    searches = lr_runs and rules.extra_lr_trials
    lr_runs = max(lr_runs, 3) if searches else lr_runs  # three bracket the best
    counts = [len(rules.seeds) + lr_runs * each.searches_lr for each in planned]
    seconds = [each.training_seconds + each.closing_seconds for each in planned]
    log.info(
        "%d runs in %s, about %s in all%s. The same command goes on after a break.",
        sum(counts),
        folder.path,
        duration(sum(count * each for count, each in zip(counts, seconds, strict=True))),
        ", and more where the best learning rate lies further out" if searches else "",
    )


def _bigram(settings: Request, facts: Facts, scoring: Scoring) -> float | None:
    """In the unit that the entrants are compared by."""
    if facts.task.unit != "tokens":
        return None
    val = facts.examples(settings, "val")
    batches = val.evaluation_batches(64, settings.evaluation.max_tokens, scoring.part)
    loss = bigram_loss(facts.examples(settings), val, batches, facts.corpus.vocabulary.size)
    if scoring.by == "loss":
        return loss
    return loss * scoring.text["tokens"] / (scoring.text["bytes"] or 1) / math.log(2)
