"""The typed keywords of the Python functions are the flags of their commands."""

import inspect
import re
import subprocess
import sys
from dataclasses import fields
from functools import reduce
from typing import get_overloads

import pytest
from typer.core import TyperOption
from typer.main import get_command

import smallforge
from smallforge.api import keywords
from smallforge.api.loaded_run import Run
from smallforge.cli.main import app
from smallforge.config.layering import FLAGS
from smallforge.inference.sampling import Sampling
from smallforge.inference.translation import Search

COMMANDS = get_command(app).commands
# These commands load a model and call one of its methods.
METHODS = {"eval": Run.evaluate, "generate": Run.generate, "chat": Run.chat}
METHODS |= {"translate": Run.translate_file}
# Only the commands read prompts from a file and draw a probe. Python has `predict` and `report`.
FROM_A_FILE = {"input", "prompt_column", "prompt_template", "no_header", "sheet", "encoding"}
COMMAND_ONLY = {"generate": FROM_A_FILE, "chat": FROM_A_FILE, "probe": {"plot"}}


def flags_of(command):
    if hasattr(command, "commands"):
        return reduce(set.union, map(flags_of, command.commands.values()))
    flags = (flag for each in command.params if isinstance(each, TyperOption) for flag in each.opts)
    return {flag[2:].replace("-", "_") for flag in flags if flag.startswith("--")} - {"json"}


def keywords_of(function):
    """What an editor offers. It reads the first overload, if there are any."""
    found = set()
    for each in inspect.signature([*get_overloads(function), function][0]).parameters.values():
        if each.kind == each.VAR_KEYWORD:
            name = re.fullmatch(r"Unpack\[(\w+)\]", each.annotation)[1]
            found |= getattr(keywords, name).__optional_keys__
        else:
            found.add(each.name)
    return found


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"models"}))
def test_every_flag_is_a_typed_keyword(name):
    functions = [METHODS[name], smallforge.load] if name in METHODS else [getattr(smallforge, name)]
    typed = reduce(set.union, map(keywords_of, functions))
    assert flags_of(COMMANDS[name]) - typed - COMMAND_ONLY.get(name, set()) == set()


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (keywords.TrainOptions, "train"),
        (keywords.TuneOptions, "tune"),
        (keywords.ResumeOptions, "resume"),
        (keywords.PrepareOptions, "prepare"),
        (keywords.CheckOptions, "check"),
        (keywords.ProbeOptions, "probe"),
        (keywords.CompareOptions, "compare"),
        (keywords.DeviceOptions, "doctor"),
        (keywords.EvaluateOptions, "eval"),
    ],
)
def test_every_typed_keyword_is_a_flag_that_the_settings_accept(options, name):
    assert options.__optional_keys__ - {"base"} <= flags_of(COMMANDS[name])
    assert options.__optional_keys__ <= {*FLAGS, "recipe", "config", "set", "bf16", "fp16"}


def test_the_overloads_of_train_and_finetune_offer_each_argument_of_train():
    named = inspect.signature(smallforge.train).parameters.keys() - {"options"}
    assert keywords_of(smallforge.train) == named | keywords.TrainOptions.__optional_keys__
    assert keywords_of(smallforge.train) < keywords_of(smallforge.finetune)


@pytest.mark.parametrize(
    "function",
    [*METHODS.values(), *smallforge.__all__[3:]],
    ids=lambda each: getattr(each, "__qualname__", each),
)
def test_help_and_notebooks_see_the_keywords_that_an_editor_does(function):
    if isinstance(function, str):
        assert function in dir(smallforge)
        function = getattr(smallforge, function)
    assert keywords_of(function) <= inspect.signature(function).parameters.keys()


def test_the_keywords_of_decoding_are_the_fields_that_they_fill():
    assert keywords.SamplingOptions.__optional_keys__ == {each.name for each in fields(Sampling)}
    assert keywords.SearchOptions.__optional_keys__ == {each.name for each in fields(Search)}


def test_the_command_imports_neither_the_keywords_nor_the_generator_of_the_manual():
    code = "import sys, smallforge.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"smallforge.api.keywords", "smallforge.config.reference"} & set(loaded)
