import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import smallforge
from smallforge.models.embedding_init import counted_embeddings
from smallforge.system.errors import InputError


def sentences(count):
    """Each has one word of each of twelve classes, in order. A class has ten words."""
    return 10 * np.arange(12) + np.random.default_rng(0).integers(10, size=(count, 12))


def is_grouped_by_class(vectors):
    vectors = F.normalize(vectors, dim=1)
    nearest = (vectors @ vectors.T).fill_diagonal_(-1).argmax(dim=1)
    return torch.equal(nearest // 10, torch.arange(120) // 10)


def test_tokens_that_are_used_alike_start_near_each_other():
    assert is_grouped_by_class(counted_embeddings(sentences(500).ravel(), 120, 8, seed=0))


@given(st.lists(st.integers(0, 9), min_size=3, max_size=40), st.sampled_from([4, 16]))
def test_any_text_gives_every_token_a_vector_and_the_same_one_again(text, width):
    vectors, again = (counted_embeddings(np.array(text), 12, width, seed=3) for _ in range(2))
    assert vectors.shape == (12, width) and vectors.isfinite().all()
    assert torch.equal(vectors, again)


@pytest.fixture
def options(tmp_path):
    letters = "".join(chr(0x4E00 + word) for word in sentences(600).ravel())
    (text := tmp_path / "text.txt").write_text(letters, encoding="utf-8")
    return {"dataset": text, "tokenizer": "char", "size": "tiny", "seq_len": 16, "max_steps": 1}


@pytest.mark.parametrize("model", ["gpt", "llama"])
def test_a_run_starts_its_embeddings_and_its_head_from_the_counts(options, tmp_path, model):
    chosen = {"training.embedding_init": "counts", "model.width": 8, "model.heads": 1}
    smallforge.train(**options, model=model, lr=1e-6, output_dir=tmp_path / "run", set=chosen)
    run = smallforge.load(tmp_path / "run")
    ids = [run.tokenizer.encode(chr(0x4E00 + word))[-1] for word in range(120)]
    for layer in (run.model.embedding.tokens, run.model.head):
        assert is_grouped_by_class(layer.weight.detach()[ids])


def test_a_model_that_cannot_start_from_counts_is_refused(options, tmp_path):
    with pytest.raises(InputError, match="new gpt or llama"):
        smallforge.train(
            **options,
            model="cozet",
            output_dir=tmp_path / "run",
            set={"training.embedding_init": "counts"},
        )
