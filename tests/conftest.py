import ctypes
import functools
import gc
import json
import os
import platform
import threading
from collections import Counter
from typing import NamedTuple

import pytest
import torch
from helpers import PAIRS, TINY, as_flags, instructions, pairs, prose, write_rows
from hypothesis import settings
from loopback_hub import TOKEN, Hub
from tiny_translators import save_base

import smallforge
from smallforge.cli import process
from smallforge.cli.main import run

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny, and the tests run side by side
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
torch.set_num_threads(1)
process.tune_memory()
if platform.libc_ver()[0] == "glibc":
    ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX: the largest tensors reuse freed memory too.

SLOW_FILES = {"test_drill.py", "test_hosted_notebook.py", "test_manual.py", "test_many_devices.py"}
"""These take long with few tests, so their size does not put them early."""


def pytest_collection_modifyitems(items):
    """Start with the long files, so that no worker is left with one while the other is idle."""
    sizes = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name not in SLOW_FILES, -sizes[item.path], item.path))


def pytest_collection_finish():
    gc.freeze()  # What has been imported stays, so no collection needs to visit it.


@pytest.fixture(scope="session", autouse=True)
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    os.environ["SMALLFORGE_CACHE"] = str(folder / "cache")
    return folder


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def text(shared):
    (shared / "text.txt").write_text(prose())
    return shared / "text.txt"


@pytest.fixture(scope="session")
def chats(shared):
    return write_rows(shared / "chats.jsonl", instructions())


@pytest.fixture(scope="session")
def preferences(shared):
    rows = [
        {"prompt": row["instruction"][:20], "chosen": "red cat", "rejected": row["output"][:24]}
        for row in instructions()
    ]
    return write_rows(shared / "preferences.jsonl", rows)


@pytest.fixture(scope="session")
def sentence_pairs(shared):
    return write_rows(shared / "pairs.jsonl", pairs(1500))


@pytest.fixture(scope="session")
def trained(shared, text):
    """A finished run. Tests that change it work on a copy."""
    options = TINY | {"max_steps": 60, "save_every": 20, "eval_every": 20}
    smallforge.train(text, output_dir=shared / "trained", **options)
    return shared / "trained"


@pytest.fixture(scope="session")
def translator(shared, sentence_pairs):
    options = {"epochs": 12, "batch_size": 48, "seq_len": 12, "set": {"model.dropout": 0}}
    smallforge.train(sentence_pairs, output_dir=shared / "translator", **PAIRS, **options)
    return shared / "translator"


@pytest.fixture(scope="session")
def pretrained(shared):
    """Gives the folder of a tiny pretrained translator of a family."""
    return functools.cache(lambda family: save_base(family, shared / f"base-{family}"))


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def call(*arguments, **options):
        capsys.readouterr()
        status = run([*map(str, arguments), *as_flags(options)])
        return Outcome(status, *capsys.readouterr())

    return call


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The client reads its address on import, so it is used from other processes."""
    server = Hub()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    variables = {
        "HF_ENDPOINT": server.url,
        "HF_TOKEN": TOKEN,
        "HF_HOME": tmp_path / "hf",
        "HF_HUB_DISABLE_XET": 1,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    yield server
    server.shutdown()
    server.server_close()
