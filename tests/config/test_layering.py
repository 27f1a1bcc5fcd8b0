from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smallforge import InputError
from smallforge.config.layering import RECIPES, resolve
from smallforge.config.yaml_files import dump_yaml, parse_yaml


def from_file(text, **options):
    Path("config.yaml").write_bytes(text.encode())
    return resolve({"config": "config.yaml", **options})


def test_later_layers_win():
    text = "optimizer: {lr: 2e-3, clip: 2}\ntraining: {batch_size: 5, seed: 5}"
    settings = from_file(text, recipe="cozet", batch_size=6, seed=6, set=["training.seed=7"])
    assert settings.optimizer.weight_decay == 0.1
    assert (settings.optimizer.lr, settings.training.batch_size, settings.training.seed) == (
        2e-3,
        6,
        7,
    )


def test_a_length_replaces_that_of_the_recipe():
    training = resolve({"recipe": "cozet", "max_steps": 50_000}).training
    assert (training.max_steps, training.max_tokens) == (50_000, None)


def test_exponents_are_numbers_and_norwegian_is_a_language():
    settings = from_file("model: {scale: 3e-4}\ndata: {source_lang: no}")
    assert settings.model.options == {"scale": 0.0003}
    assert settings.data.source_lang == "no"


def test_bom_crlf_and_letter_case_change_nothing():
    clean = from_file("optimizer:\n  name: adamw\n  lr: 0.01\n")
    assert from_file("\ufeffOptimizer:\r\n  Name: AdamW\r\n\r\n  LR: 0.01") == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("training: {batch_sise: 3}", "Did you mean training.batch_size"),
        ("training: {lr: 3}", "Did you mean optimizer.lr"),
        ("training: {batch_size: 0}", "training.batch_size is 0"),
        ("optimizer: {lr: nan}", "optimizer.lr"),
        ("training:\n  seed: 1\n  seed: 2", "line 3.*given twice"),
        ("training: [", "not valid YAML"),
        ("- 1", "sections"),
        ("model: " + "[" * 5000, "limit"),
        (
            "a0: &a0 [1, 1]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "limit",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(InputError, match=message):
        from_file(text)


@given(
    st.text(st.characters(codec="utf-8"))
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.integers(-(2**64), 2**64)
    | st.sampled_from(["3e-4", "true", "007", "", "null"])
)
def test_saved_values_read_back_as_they_were(value):
    assert parse_yaml(dump_yaml({"model.key": value}), "x") == {"model": {"key": value}}


@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.iterdir()))
def test_recipes_use_adamw_and_no_ngrams(name):
    settings = resolve({"recipe": name})
    assert (settings.model.name, settings.optimizer.name) == (name, "adamw")
    assert not settings.model.options.get("ngram_order")


@pytest.mark.parametrize(
    ("size", "batch", "rate"), [(None, 32, 6e-4), ("small", 32, 1e-3), ("xlarge", 16, 1e-4)]
)
def test_ripples_config_names_a_size_with_its_batch_and_rate(size, batch, rate):
    settings = resolve({"recipe": "ripple", "config": size, "iters": 200})
    assert (settings.training.batch_size, settings.optimizer.lr) == (batch, rate)
    assert settings.training.max_steps == 200


def test_lumias_micro_batches_become_steps():
    settings = from_file(
        "training: {max_steps: 400, gradient_accumulation_steps: 8, save_steps: 80, "
        "learning_rate: 1e-4, hf_repo_id: me/lumia, use_cpu: true}\n"
        "qlora: {enabled: true, r: 4}\ncft: {enabled: true, resume_checkpoint: best.pt}",
        recipe="lumia",
    )
    assert (settings.training.max_steps, settings.training.epochs) == (50, 1)
    assert (settings.output.save_every, settings.evaluation.every) == (10, 10)
    assert (settings.lora.enabled, settings.lora.rank) == (True, 4)
    assert settings.base.path == "me/lumia/best.pt"


def test_a_lumia_stream_is_scheduled_over_50000_micro_batches():
    settings = from_file("training: {max_steps: -1}\ndata: {hf_repo: a/b}", recipe="lumia")
    assert settings.training.max_steps == 12_500


def test_changing_what_was_parsed_does_not_change_the_next_reading():
    parse_yaml("model: {layers: 2}", "x")["model"].clear()
    assert parse_yaml("model: {layers: 2}", "x") == {"model": {"layers": 2}}
