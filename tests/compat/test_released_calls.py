"""Programs as they were written against the releases, with the old paths and arguments."""

import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, write_rows
from smallforge.data.batches import Feed
from smallforge.data.corpus import load_corpus
from smallforge.data.examples import examples_of
from smallforge.machine import Machine

import smallforge
from smallforge.config.layering import validate
from smallforge.config.settings import DataSettings, ModelSettings
from smallforge.models import registry

CPU = Machine.pick("cpu", "fp32")


def tiny(name, corpus, **values):
    settings = validate({"model.name": name, "model.size": "tiny", "training.seq_len": 64} | values)
    torch.manual_seed(0)
    size, pad_id = corpus.vocabulary.size, corpus.vocabulary.pad_id
    return registry.build(settings.model, size, 64, pad_id), settings


def test_files_are_read_with_the_released_arguments():
    from smallforge.data.pairs import PairShapes
    from smallforge.data.shapes import Shapes

    from smallforge.data import formats, pair_files, sources, tables

    lines, table = Path(write_rows(Path("a.jsonl"), [{"text": "one"}])), Path("b.csv")
    table.write_text("en,de\nold,älter\n", encoding="latin-1")
    Path("c.po").write_text('msgid "a"\nmsgstr "ein"\n\n#, fuzzy\nmsgid "b"\nmsgstr "x"\n')
    data, notes = DataSettings(source_lang="en", target_lang="de"), []
    for rows in (
        tables.read_json_lines(lines, "utf-8"),
        tables.read_json(lines, "utf-8"),
        formats.rows_of(lines, DataSettings(), Shapes(DataSettings())),
    ):
        assert [values for _, values in rows] == [{"text": "one"}]
    [(_, pair)] = pair_files.read_table(table, "latin-1", False, PairShapes(data))
    assert pair == {"en": "old", "de": "älter"}
    [(_, pair)] = pair_files.read_catalogue(Path("c.po"), "utf-8", PairShapes(data), notes.append)
    assert pair == {"en": "a", "de": "ein"} and "fuzzy" in notes[0]
    assert sources.list_files("*.jsonl") == [lines]


def test_parquet_is_read_without_options():
    import pyarrow
    from pyarrow import parquet

    from smallforge.data import tables

    parquet.write_table(pyarrow.table({"text": ["one", "two"]}), "a.parquet")
    assert [values["text"] for _, values in tables.read_parquet(Path("a.parquet"))] == [
        "one",
        "two",
    ]


def test_rows_that_do_not_fit_are_described_and_reported(chats, caplog):
    from smallforge.data.examples import describe_losses, report_losses

    data = DataSettings(dataset=str(chats), tokenizer="char")
    whole = examples_of(corpus := load_corpus(data), "train", data, 512)
    report_losses(whole, "training")
    assert "0 were cut" in describe_losses(whole, "training") and "were cut" not in caplog.text
    cut = examples_of(corpus, "train", data, int(whole.lengths.max()) - 2)
    report_losses(cut, "training")
    assert describe_losses(cut, "training") in caplog.text


def test_a_run_is_summed_up_with_the_arguments_of_the_first_release(trained):
    from smallforge.training.running import summarise

    from smallforge.runs.folder import RunFolder

    assert summarise(RunFolder(trained), 32, {}).steps == 60


def test_the_loops_of_both_releases_take_the_same_step(text):
    from smallforge.training.schedule import Schedule

    from smallforge.evaluation.loss import evaluate
    from smallforge.tasks.text import Text
    from smallforge.training.loop import Loop

    data = DataSettings(dataset=str(text), tokenizer="char")
    corpus = load_corpus(data, enough=lambda source: 3000)
    assert 2000 < len(corpus.train.ids) <= 3001  # with the end token
    examples, losses = examples_of(corpus, "train", data, 16), []
    first = examples.evaluation_batches(4, 64)
    for task in ([], [Text()]):
        model, settings = tiny("gpt", corpus, **{"optimizer.lr": 0.01})
        feed = Feed(examples, settings.training, parts=1)
        loop = Loop(model, *task, feed, corpus.vocabulary, settings, CPU, Schedule(0), 5)
        assert loop.feed is feed and loop.machine is CPU
        for _ in range(2):
            losses.append(evaluate(model, examples, first, corpus.vocabulary, machine=CPU)["loss"])
            loop.train_step()
    assert losses[1] < losses[0] and losses[2:] == losses[:2]
    with pytest.raises(TypeError, match="accelerator"):
        Loop(model)


def test_models_are_sized_and_pinned():
    from smallforge.models.own_class import construct
    from smallforge.training.budget import LADDER
    from smallforge.training.counting import table_rows
    from smallforge.training.defaults import is_built_in

    from smallforge.models.footprint import parameter_count

    settings = ModelSettings(name="gpt", size="tiny")
    config, model = registry.configure(settings, 50, 16), registry.build(settings, 50, 16, None)
    assert parameter_count(settings, config) == sum(each.numel() for each in model.parameters())
    registry.pin(settings, config)
    assert settings.options["width"] == config.width and table_rows(model) == 0
    assert construct("torch.nn:Linear", {"in_features": 2, "out_features": 3}).weight.numel() == 6
    assert is_built_in(validate({})) and not is_built_in(validate({"model.name": f"{ROOT}/a.py:B"}))
    assert (LADDER[0].seq_len, LADDER[0].parameters) == (64, 40_960)


def test_welch_gives_the_textbook_p_value():
    from smallforge.experiments.statistics import welch

    assert welch([1, 2, 3], [4, 5, 6]) == pytest.approx(0.0213, abs=1e-4)  # t = 3.674, 4 degrees
    assert welch([1], [2, 3]) == welch([1, 1], [1, 1]) == 1


def test_an_encoder_decoder_responds_and_is_scored(sentence_pairs):
    from smallforge.data.language_marks import answering_frame

    from smallforge.evaluation import answers, translation
    from smallforge.inference.responding import respond
    from smallforge.inference.sampling import Sampling

    data = DataSettings(dataset=str(sentence_pairs), source_lang="en", target_lang="de")
    corpus = load_corpus(data)
    model, settings = tiny("translator", corpus, **{"evaluation.max_tokens": 20})
    arguments = model, examples_of(corpus, "val", data, 16), corpus.vocabulary, settings, CPU
    assert 0 <= translation.validation_scores(*arguments)["val_chrf"] < 50
    assert answers.response_scores(*arguments)["val_exact_match"] == 0
    frame, sampling, seen = answering_frame(corpus.vocabulary, data), Sampling(4, seed=3), []
    sources = [ids.tolist() for ids in frame.sources(["red cat", "a dog", "old"])]
    apart = respond(model.eval(), frame, sources, sampling, 1, seen.append)
    assert apart == respond(model, frame, sources, sampling)
    assert seen == [token for answer in apart for token in answer.token_ids] != []


def test_an_export_is_written_and_checked_step_by_step(trained):
    from smallforge.runs.assembly import open_run
    from smallforge.runs.trust import Trust

    from smallforge.publishing import export, export_check, gguf_file, modelfile

    run = open_run(trained, torch.device("cpu"), trust=Trust(code=False))
    export.write_export(run, Path("out"), adapter=False)
    with torch.no_grad():
        checked = export_check.check_folder(run, Path("out"), "f32", adapter=False)
    assert checked.max_logit_difference < 1e-3
    assert "smallforge.layers.dropout" in sys.modules  # its name ends like the folder's
    with pytest.raises(smallforge.InputError, match="no GGUF export of a gpt model"):
        gguf_file.refuse_unfit(run.spec, "gpt", run.vocabulary.tokenizer)
    Path("Modelfile").write_text("another model's")
    assert modelfile.modelfile_path(Path("a.gguf"), "FROM a") == Path("a.Modelfile")
