"""Every module and name of a release still imports. The lists are in `tests/fixtures/released`."""

import inspect
import json
import pickle
import subprocess
import sys
from functools import reduce
from importlib import import_module

import pytest
from released import RECORDS, RELEASES

import smallforge
from smallforge.system.old_names import changes, find, table


def released_modules(release):
    return json.loads((RECORDS / f"names-{release}.json").read_text()).items()


def imported(statement):
    exec(statement, scope := {})
    return scope["found"]


def today(path):
    return import_module(f"smallforge.{path}".rstrip("."))


def in_new_process(code):
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_module_is_todays_by_each_way_of_importing(release):
    for path, _ in released_modules(release):
        if path:
            expected, whole = today(table()["modules"].get(path, path)), f"smallforge.{path}"
            package, _, last = whole.rpartition(".")
            assert reduce(getattr, path.split("."), smallforge) is expected
            assert imported(f"import {whole} as found") is expected
            assert imported(f"from {package} import {last} as found") is expected
            assert expected.__name__.removeprefix("smallforge.") not in table()["modules"]


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_name_is_todays_object_or_an_adapter(release):
    for path, names in released_modules(release):
        home = table()["modules"].get(path, path)
        for name in names:
            statement = f"from {f'smallforge.{path}'.rstrip('.')} import {name} as found"
            place = table()["names"].get(home, {}).get(name, f"{home}:{name}")
            module, _, attributes = place.partition(":")
            expected = reduce(getattr, attributes.split("."), today(module))
            assert imported(statement) is getattr(today(path), name) is expected
            assert not isinstance(expected, type(sys)), f"a submodule hides {path}:{name}"


def test_the_table_lists_only_what_todays_modules_lack():
    for path, names in table()["names"].items():
        assert path not in table()["modules"]
        assert not names.keys() & vars(today(path)).keys(), path
    assert not changes().keys() & table()["modules"].keys()


def test_each_renamed_keyword_leads_to_a_parameter_and_hides_none():
    for place, new_names in table()["keywords"].items():
        parameters = inspect.signature(find(place)).parameters.keys()
        assert set(new_names.values()) <= parameters and not new_names.keys() & parameters, place


def test_a_renamed_class_is_found_by_a_pickle_and_a_star_import():
    from smallforge.system.accelerator import Accelerator

    assert pickle.loads(b"csmallforge.machine\nMachine\n.") is Accelerator
    assert imported("from smallforge.machine import *; found = Machine") is Accelerator


def test_a_name_that_never_existed_fails_as_usual():
    assert not hasattr(smallforge, "nothing") and not hasattr(today("runs.log"), "nothing")
    with pytest.raises(ModuleNotFoundError):
        today("models.nothing")


def test_old_paths_are_attributes_in_a_new_process_and_load_nothing_before_their_use():
    in_new_process(
        "import sys, smallforge\n"
        "assert not smallforge.old_names.table.cache_info().currsize\n"
        "assert smallforge.errors.InputError is smallforge.InputError\n"
        "import smallforge.publishing.export, smallforge.experiments.doctor\n"
        "assert 'torch' not in sys.modules"
    )
