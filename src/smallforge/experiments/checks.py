"""Is this model sound?"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from smallforge.config.request import validate
from smallforge.config.settings import Settings
from smallforge.data.vocabulary import Vocabulary
from smallforge.experiments.bench import (
    Bench,
    WithoutNoise,
    difference,
    features_of,
    is_large,
    shake,
    source_cache,
    switch_off_dropout,
)
from smallforge.experiments.causality import LONG_INPUTS, find_leak, longest_input
from smallforge.experiments.drills import OneBatch, loop_on
from smallforge.experiments.subject import Subject
from smallforge.layers.cache import Cache
from smallforge.models.language_model import LanguageModel
from smallforge.runs.tensors import load_into, read_tensors, weights_of, write_tensors
from smallforge.system.console import log
from smallforge.system.errors import SmallforgeError
from smallforge.system.machine import Machine


class Finding(NamedTuple):
    status: Literal["pass", "fail", "skip"]
    detail: str


def _most(subject: Subject) -> int:
    return max(subject.seq_len, 256 if is_large(subject.copy()) else LONG_INPUTS[0])


def _shaken(subject: Subject, *, training: bool = False, seed: int = 0) -> Bench:
    shake(model := subject.copy(), seed)
    return Bench(model, subject.vocabulary.size, training=training)


def causality(subject: Subject) -> Finding:
    leak, tried = find_leak(subject, _most(subject))
    if leak:
        return Finding("fail", str(leak))
    return Finding(
        "pass", f"No output depends on later tokens, in either mode, up to length {tried}."
    )


def batch_independence(subject: Subject) -> Finding:
    for training in (False, True):
        bench, sizes = _shaken(subject, training=training), []
        for trial in range(6):
            ids, others = bench.ids(3, bench.length), bench.ids(3, bench.length)
            row = trial % 3
            others[row] = ids[row]
            changed = (
                bench.logits(others)[row] if trial < 3 else bench.logits(ids[row : row + 1])[0]
            )
            sizes.append(difference(bench.logits(ids)[row], changed))
        if sorted(sizes)[-2] > bench.tolerance:
            return Finding(
                "fail",
                f"A row's logits change with the other rows of its batch (by {max(sizes):.1e} of "
                "the "
                f"largest) in {'train' if training else 'eval'} mode. Look for a mean, a norm or a "
                "reshape across the batch. To see it: compare model(ids)[:1] with model(ids[:1]).",
            )
    return Finding("pass", "No row depends on another.")


@torch.no_grad()
def decoding(subject: Subject) -> Finding:
    bench, sizes = _shaken(subject), []
    if not bench.model.caches:
        return Finding(
            "skip", "It keeps no decoding state, so generating reads the whole text anew."
        )
    for _ in range(2):
        ids = bench.ids(1, bench.length)
        with bench.isolated():
            cache = source_cache(bench.model, 1) or Cache()
            pieces = ids.split([5] + [1] * (bench.length - 5), dim=1)
            stepwise = [bench.thinned(bench.model.features(piece, cache)) for piece in pieces]
        sizes.append(difference(bench.logits(ids, ties=True), torch.cat(stepwise, dim=1)))
    if min(sizes) > max(bench.tolerance, 1e-3):
        return Finding(
            "fail",
            f"Decoding with the state differs from one pass (by {min(sizes):.1e} of the largest "
            "logit). "
            "Check that positions go on from the state. To see it: feed 5 ids, then one at a time.",
        )
    return Finding("pass", f"Token by token equals one pass, within {min(sizes):.0e}.")


def _loss(model: LanguageModel, ids: Tensor) -> Tensor:
    features = features_of(model, ids)
    loss = F.cross_entropy(
        model.head(features.states).float().flatten(0, 1), ids.roll(-1, 1).flatten()
    )
    return loss if features.aux_loss is None else loss + features.aux_loss


def gradients(subject: Subject) -> Finding:
    dead: set[str] | None = None
    for seed in range(6):  # an expert that one router ignores is picked by another
        bench = _shaken(subject, training=True, seed=seed)
        with bench.isolated():
            _loss(bench.model, bench.ids(4, bench.length)).backward()
        named = [
            (name, w.grad) for name, w in bench.model.core.named_parameters() if w.requires_grad
        ]
        none = {name for name, grad in named if grad is None or not grad.to_dense().any()}
        if not (dead := none if dead is None else dead & none):
            return Finding("pass", f"All {len(named)} trainable tensors get a gradient.")
    return Finding(
        "fail",
        f"No gradient reaches {', '.join(sorted(dead or ())[:8])}. "
        "They are unused, detached or behind "
        "an argmax. To see it: call backward on a loss, and look at their .grad.",
    )


def numerics(subject: Subject) -> Finding:
    bench = _shaken(subject)
    length, model = longest_input(bench, _most(subject)), subject.copy()
    shake(model, 0)
    switch_off_dropout(model)
    if not features_of(model, bench.ids(1, length)).states.isfinite().all():
        return Finding(
            "fail",
            f"The outputs are not finite at length {length}. "
            "Look for an exp or a product along time.",
        )
    ids = bench.ids(1, min(length, 512))
    for half in (False, True):
        model.train().zero_grad()
        try:
            with torch.autocast("cpu", torch.bfloat16, enabled=half):
                loss = _loss(model, ids)
            loss.backward()
        except (RuntimeError, SmallforgeError) as error:
            if not half:
                raise
            return Finding(
                "skip",
                f"It is finite at length {length}, but does not run in bfloat16 on a CPU: {error}",
            )
        named = model.core.named_parameters()
        bad = [
            name
            for name, w in named
            if w.grad is not None and not w.grad.to_dense().isfinite().all()
        ]
        if bad or not loss.isfinite():
            what = f"gradient of {bad[0]}" if loss.isfinite() else "loss"
            precision = "under bfloat16 autocast" if half else "in float32"
            return Finding(
                "fail", f"The {what} is not finite at length {ids.shape[1]} {precision}."
            )
    return Finding(
        "pass", f"Finite at length {length}, and so are its gradients in float32 and bfloat16."
    )


def overfit(subject: Subject) -> Finding:
    lowest, goal = float("inf"), 0.5
    large = is_large(subject.copy())
    for name, rate in (
        (("adamw", 2e-4),) if large else (("muon", 0.01), ("adamw", 3e-3), ("adamw", 0.05))
    ):
        model, steps = subject.copy(), 60 if large else 300
        switch_off_dropout(model)
        values = {"name": name, "lr": rate, "schedule": "constant", "ngram_restart": False}
        settings = validate(
            {f"optimizer.{k}": v for k, v in values.items()}
            | {"training.batch_size": 1, "training.max_steps": steps}
        )
        examples = OneBatch(subject.vocabulary.size, 16, model.translates)
        loop = loop_on(examples, model, subject.vocabulary, settings, Machine(torch.device("cpu")))
        while not loop.done:
            with WithoutNoise():
                loop.train_step()
            sums, loop.state.unlogged = loop.state.unlogged, {}
            if (lowest := min(lowest, sums.get("nats", float("inf")) / 16)) < goal:
                return Finding(
                    "pass",
                    f"It learns one batch, to a loss of {lowest:.2f} in {loop.state.step} steps.",
                )
    return Finding(
        "fail",
        f"It cannot learn 16 tokens by heart: the loss stays at {lowest:.2f}, and should fall "
        f"below {goal}. "
        "Look for a softmax or a squashing function on the logits, or an input that is ignored.",
    )


def round_trip(subject: Subject) -> Finding:
    shake(model := subject.copy(), 0)
    torch.manual_seed(1)
    other = subject.build()
    with tempfile.TemporaryDirectory() as folder:
        write_tensors(Path(folder, "weights"), weights_of(model.core))
        load_into(
            weights_of(other.core), read_tensors(Path(folder, "weights"))[0], "The saved file"
        )
    first, second = (
        Bench(each, subject.vocabulary.size, training=False) for each in (model, other)
    )
    ids = first.ids(2, first.length)
    if first.differs(first.logits(ids), second.logits(ids)):
        return Finding(
            "fail",
            "Saved and loaded into a new instance, it gives other logits. "
            "Something random is missing "
            "from its state_dict: look for a plain tensor, or layers in a plain list.",
        )
    return Finding("pass", "Saved and loaded, it gives the same logits.")


CHECKS: list[Callable[[Subject], Finding]] = [
    causality,
    batch_independence,
    decoding,
    gradients,
    numerics,
    overfit,
    round_trip,
]


def run_checks(subject: Subject) -> dict[str, Finding]:
    _shaken(subject)  # a model that cannot run at all is bad input, and no finding
    findings = {}
    for check in CHECKS:
        log.info("Checking %s.", check.__name__)
        try:
            findings[check.__name__] = check(subject)
        except (RuntimeError, SmallforgeError) as error:
            findings[check.__name__] = Finding("fail", f"It raised an error: {error}")
    return findings


def refuse_leak(model: LanguageModel, settings: Settings, vocabulary: Vocabulary) -> None:
    """The quick check that a user's class gets before it is trained."""
    if settings.training.allow_leak:
        return
    seq_len = settings.training.seq_len
    subject = Subject.of_module(model, settings, vocabulary)
    try:
        with torch.random.fork_rng([]):
            leak, _ = find_leak(subject, seq_len, quick=True)
    except (RuntimeError, TypeError, SmallforgeError) as error:
        log.warning("Causality is not checked, as a copy of the model does not run: %s", error)
        return
    if leak:
        raise SmallforgeError(
            f"{type(model.core).__name__} fails the causality check: it sees the future, so its "
            f"loss would mean nothing.\n{leak}\nTo train it all the same, pass --allow-leak."
        )
