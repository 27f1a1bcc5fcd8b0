from pathlib import Path

import pytest
import torch
from helpers import PAIRS, in_german, random_model
from torch.testing import assert_close

import smallforge
from smallforge.config.request import validate
from smallforge.data.batching.batches import Batch
from smallforge.data.tokenization.tokenizer import Tokenizer
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.system.errors import InputError
from smallforge.tasks.translation import TranslationTask

LINES = ["the red cat", "a dog sees", "the dog sees a red cat"]
GERMAN = list(map(in_german, LINES))
SOURCE, TARGET = torch.tensor([[5, 6, 7, 0], [8, 9, 4, 3]]), torch.tensor([[1, 4, 9], [1, 7, 3]])


@pytest.fixture(scope="module")
def ensemble(shared, sentence_pairs):
    options = PAIRS | {"model": "ensemble", "epochs": 5, "batch_size": 32, "seq_len": 12}
    smallforge.train(
        sentence_pairs, output_dir=shared / "ensemble", set={"model.dropout": 0}, **options
    )
    return shared / "ensemble"


def test_it_predicts_the_mean_of_its_members_probabilities():
    model = random_model("ensemble", members=3, aligns=True)
    each = [member(SOURCE, TARGET).logits.softmax(-1) for member in model.members.values()]
    assert_close(model(SOURCE, TARGET).logits.exp(), sum(each) / 3)


def test_members_start_from_different_weights():
    first, second = random_model("ensemble", spread=0).members.values()
    assert not first.head.weight.equal(second.head.weight)


def test_a_member_learns_what_it_would_learn_alone():
    model, batch = random_model("ensemble").train(), Batch(TARGET, TARGET + 1, None, SOURCE)
    given = Vocabulary(Tokenizer.of_ids(23)), validate({"training.label_smoothing": 0.1})
    for member in model.members.values():
        together, alone = (
            torch.autograd.grad(
                TranslationTask().objective(each, *given)(batch, None, False)[0],
                list(member.parameters()),
            )
            for each in (model, member)
        )
        assert_close([2 * grad for grad in together], list(alone))


@pytest.mark.parametrize("beam", [1, 4])
def test_it_translates_sentences_that_end_at_different_times(ensemble, beam):
    assert smallforge.load(ensemble).translate(LINES, beam=beam) == GERMAN


def test_its_export_translates_in_transformers_and_here(ensemble):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    smallforge.export(ensemble, "out")
    assert smallforge.load("out").translate(LINES) == GERMAN
    model = AutoModelForSeq2SeqLM.from_pretrained("out", trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained("out", trust_remote_code=True)
    found = model.generate(**tokenizer(LINES, return_tensors="pt", padding=True), num_beams=3)
    assert tokenizer.batch_decode(found, skip_special_tokens=True) == GERMAN


def test_ctranslate2_is_refused_with_the_cause(ensemble):
    with pytest.raises(InputError, match="cannot run an ensemble"):
        smallforge.export(ensemble, "out", format="ctranslate2")
    assert not Path("out").exists()


@pytest.mark.parametrize("lora", [False, True])
def test_it_can_be_fine_tuned(ensemble, sentence_pairs, lora):
    smallforge.finetune(ensemble, sentence_pairs, output_dir="tuned", max_steps=2, lora=lora)
    assert smallforge.load("tuned").translate(LINES) == GERMAN
