"""Takes the n-gram model off a run that is exported as a stock class, which has no place for it."""

from dataclasses import replace

import torch

from smallforge.config.request import under, validate
from smallforge.data.batching.windows import Windows
from smallforge.data.tokenization.tokenizer import Ids
from smallforge.evaluation.loss import evaluate
from smallforge.models.ngram.head import NgramHead
from smallforge.models.ngram.switch import SWITCH, scoring_length
from smallforge.publishing.export.stock import has_stock_class
from smallforge.runs.loading.assembly import Loaded
from smallforge.runs.loading.training_data import reload_corpus
from smallforge.runs.tensors import load_into, weights_of
from smallforge.system.accelerator import Accelerator
from smallforge.system.console import log
from smallforge.system.errors import InputError

_SCORED_TOKENS = 32768


def without_ngram_model(run: Loaded) -> tuple[Loaded, dict[str, float]]:
    """The run as it is exported, and the fields of `Export` that say what that costs."""
    if not (has_stock_class(run.spec) and isinstance(run.model.head, NgramHead)):
        return run, {}
    off = under("model", count_order=0, recall=0) | {SWITCH: False}
    settings = validate(run.settings.flat(given_only=True) | off)
    with torch.random.fork_rng([]):
        network = run.spec.build(settings, run.vocabulary).eval()
    own, trained = weights_of(network), run.model.state_dict()
    load_into(own, {name: trained[name] for name in own}, "The network")
    alone = replace(run, settings=settings, model=network)
    notice = "The n-gram model stays behind, since no other runtime can run it."
    try:
        ids = reload_corpus(run.folder, run.settings.data, run.vocabulary, "").side("val").ids
    except InputError:
        log.warning("%s What that costs is unknown, since the data has moved or changed.", notice)
        return alone, {}
    ids = ids[:_SCORED_TOKENS]
    before, after = (_loss(each, ids) for each in (run, alone))
    log.info(
        "%s On %s validation tokens, the loss is %.3f with it and %.3f without.",
        *(notice, f"{len(ids):,}", before, after),
    )
    return alone, {"loss_with_ngram_model": before, "loss_without_ngram_model": after}


def _loss(run: Loaded, ids: Ids) -> float:
    """In windows of the length that this model is used with."""
    length = scoring_length(run.settings)
    windows = Windows(ids, length, wrap=False, start=run.vocabulary.tokenizer.start_ids)
    batches = windows.evaluation_batches(max(4096 // length, 1), None)
    scores = evaluate(run.model, windows, batches, run.vocabulary, Accelerator(torch.device("cpu")))
    return float(scores["loss"] or 0)
