"""The padding that spares MPS, and a CPU in bfloat16, from building kernels for many shapes."""

import numpy as np
import pytest
from helpers import PAIRS, TINY, assert_same_weights

import smallforge
from smallforge.data.batching.batches import Batch
from smallforge.system.accelerator import Accelerator


def test_lengths_round_up_to_a_few_and_never_past_the_limit():
    rows = (np.ones((1, length), dtype=np.int64) for length in range(1, 201))
    rounded = [Batch.of(row, row, row).rounded(0, 200) for row in rows]
    for part in ("inputs", "targets", "source"):
        lengths = {getattr(batch, part).shape[1] for batch in rounded}
        assert lengths == {16, 24, 32, 48, 64, 96, 128, 192, 200}
    assert [int(batch.inputs.sum()) for batch in rounded] == list(range(1, 201))


@pytest.mark.parametrize(
    ("lengths", "padded"), [((9, 12), (12, 12)), ((12, 10), (12, 12)), ((8, 12), (8, 12))]
)
def test_a_source_and_target_of_nearly_one_length_get_the_same(lengths, padded):
    source, target = (np.ones((2, length), dtype=np.int64) for length in lengths)
    batch = Batch.of(target, target, source).squared(0)
    assert (batch.source.shape[1], batch.inputs.shape[1]) == padded
    scored = batch.targets.flatten()[slice(None) if batch.scored is None else batch.scored]
    assert scored.tolist() == [1] * target.size


@pytest.mark.parametrize(
    ("kind", "model", "need"),
    [
        ("chats", {}, "wants_few_shapes"),
        ("chats", {"model": "tmt"}, "wants_few_shapes"),
        ("sentence_pairs", PAIRS, "wants_few_shapes"),
        ("sentence_pairs", PAIRS, "builds_kernels"),
    ],
)
def test_rounding_changes_no_result(kind, model, need, request, monkeypatch):
    smooth = {"model.dropout": 0, "optimizer.eps": 1e-4}
    options = TINY | model | {"seq_len": 200, "max_steps": 3, "set": smooth}
    data = request.getfixturevalue(kind)
    plain = smallforge.train(data, output_dir="plain", **options)
    monkeypatch.setattr(Accelerator, need, True)
    rounded = smallforge.train(data, output_dir="rounded", **options)
    assert_same_weights("plain", "rounded", 2e-4)
    assert rounded.val_loss == pytest.approx(plain.val_loss, abs=1e-4)
