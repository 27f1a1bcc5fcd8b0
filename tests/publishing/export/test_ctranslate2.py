"""A CTranslate2 export translates as its run does, without torch."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PAIRS, pairs, write_rows
from tiny_translators import FAMILIES

import smallforge
from smallforge import InputError, SmallforgeError
from smallforge.inference.translation import Search, translate
from smallforge.publishing.export.ctranslate2.example import run_example

EN_DE = {"source_lang": "en", "target_lang": "de"}
PLAIN = {"model.aligns": False, "model.dropout": 0}
BRIEF = {"max_steps": 1, "batch_size": 4, "seq_len": 44, "set": {"evaluation.max_tokens": 16}}
SENTENCES = ["the old cat", "", "a dog sees a bird", "red </s> blue"]
WITHOUT_TORCH = """
import runpy, sys
sys.modules.update(torch=None, transformers=None, smallforge=None)
runpy.run_path("out/translate.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def few(shared):
    return write_rows(shared / "a-few-pairs.jsonl", pairs(40))


@pytest.fixture(scope="module")
def plain(shared, sentence_pairs):
    options = PAIRS | {"max_steps": 60, "batch_size": 32, "seq_len": 12, "set": PLAIN}
    return smallforge.train(sentence_pairs, output_dir=shared / "plain", **options).run_dir


def exported(run, dtype="f32"):
    return smallforge.checked_export(run, "out", format="ctranslate2", dtype=dtype)


def greedily(lines, program="translate.py"):
    options = Path("out/decoding.json")
    options.write_text(json.dumps(json.loads(options.read_text()) | {"beam_size": 1}))
    assert len(list(filter(None, Path("out", program).read_text().splitlines()))) == 10
    return run_example(Path("out", program), lines)[0]


def test_the_example_runs_without_torch_and_translates_as_the_run_does(plain, cli):
    outcome = cli("export", plain, "out", format="ctranslate2", json=True)
    assert outcome.json["max_logit_difference"] < 1e-3
    assert repr(pairs(1)[0]["translation"]["en"]) in outcome.err
    given = "\ufeff" + "\r\n".join(SENTENCES)
    ran = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH], input=given.encode(), capture_output=True
    )
    run = smallforge.load(plain)  # `run.translate` would keep "</s>" from the model, as a tag
    expected = translate(
        run.model, run.vocabulary, SENTENCES, Search(), run.settings.training.seq_len
    )
    assert ran.stdout.decode().splitlines() == expected, ran.stderr
    assert len(set(expected)) == len(SENTENCES)
    assert Path("out/translate.py").read_text() in Path("out/README.md").read_text()
    assert json.loads(Path("out/decoding.json").read_text())["beam_size"] == 5


def test_int8_is_a_third_of_the_size_and_close(plain):
    done = exported(plain, "int8")
    assert 1e-4 < done.max_logit_difference < 0.3
    weights = Path(plain, "best/model.safetensors").stat().st_size
    assert Path("out/model.bin").stat().st_size < weights / 3


@pytest.mark.parametrize("dtype", ["int8", "f16"])
def test_rounding_a_pretrained_model_leaves_the_run_to_compare_with(pretrained, few, dtype):
    smallforge.finetune(pretrained("t5"), few, output_dir="run", **EN_DE, **BRIEF)
    assert 1e-5 < exported("run", dtype).max_logit_difference < 0.3


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_writes_what_its_run_writes(pretrained, few, family):
    options = BRIEF | {
        "marian": {"set": BRIEF["set"] | {"model.train_embeddings": True}, "lr": 0.05},
        "nllb": {"lora": True, "lr": 0.05},
        "mbart": {"both_directions": True},
    }.get(family, {})
    smallforge.finetune(pretrained(family), few, output_dir="run", **EN_DE, **options)
    done = exported("run/final")
    assert done.max_logit_difference < 1e-3
    run = smallforge.load("run/final")
    assert greedily(["a cat", " "]) == [*run.translate(["a cat"], beam=1, **EN_DE), ""]
    assert Path("out/translate_back.py").exists() == (family == "mbart")
    if family == "mbart":
        expected = run.translate(["rot"], beam=1, source_lang="de", target_lang="en")
        assert greedily(["rot"], "translate_back.py") == expected


@pytest.mark.parametrize("options", [{"both_directions": True}, {"target_tokenizer": "char"}])
def test_our_translator_with_language_tokens_or_two_tokenizers(few, options):
    smallforge.train(few, output_dir="run", **PAIRS | BRIEF | options | {"set": PLAIN})
    done = exported("run")
    assert done.max_logit_difference < 1e-3
    assert greedily(["a cat"]) == smallforge.load("run").translate(["a cat"], beam=1)


def test_a_conversion_that_computes_something_else_is_not_kept(plain, monkeypatch):
    monkeypatch.setattr("smallforge.publishing.export.ctranslate2.conversion.ROPE_BASE", 1.0)
    with pytest.raises(SmallforgeError, match="failed its check"):
        exported(plain)
    assert not list(Path().iterdir())


def test_a_run_whose_data_is_gone_still_exports(plain):
    settings = Path(shutil.copytree(plain, "run"), "settings.yaml")
    settings.write_text(settings.read_text().replace("pairs.jsonl", "gone.jsonl"))
    assert exported("run").max_logit_difference < 1e-3


def test_the_default_translator_names_the_setting_before_training_and_on_export(few, cli, trained):
    for flags in (["--dry-run"], []):
        said = cli("train", *flags, dataset=few, output_dir="run", **PAIRS | BRIEF).err
        assert "not to CTranslate2, which needs --set model.aligns=false" in said
    with pytest.raises(InputError, match=r"--set model\.aligns=false"):
        exported("run")
    with pytest.raises(InputError, match="for translators"):
        exported(trained)
