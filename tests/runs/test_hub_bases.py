"""A base on the Hub whose owner updates it or gates it, served on loopback."""

import hashlib
import json
import re
import shutil
import sys
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from helpers import TINY, log_of
from huggingface_hub import constants
from safetensors.torch import load_file
from tiny_families import save_family

import smallforge

NAME, SECRET = "maker/base", "hf_notARealSecret"
FIRST, SECOND = "1" * 40, "2" * 40
SHORT = {"max_steps": 1, "seq_len": 16, "batch_size": 2, "lora": True}


class Repository(BaseHTTPRequestHandler):
    """Serves the folders in `server.commits`, of which the last is `main`."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, headers, status, body = self.server, {}, 200, b"[]"
        if wanted := re.search(r"/resolve/([^/]+)/([^?]*)", self.path):
            commit = list(hub.commits)[-1] if wanted[1] == "main" else wanted[1]
            if hub.gated and self.headers.get("Authorization") != f"Bearer {SECRET}":
                status, headers = 403, {"X-Error-Code": "GatedRepo"}
            elif commit not in hub.commits:
                status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
            elif not (file := hub.commits[commit] / wanted[2]).is_file():
                status, headers = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            else:
                body = file.read_bytes()
                headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}
        elif "/tree/" not in self.path:
            body = json.dumps({"id": NAME, "sha": list(hub.commits)[-1]}).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def served(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Repository)
    server.commits, server.gated = {FIRST: save_family("llama3", tmp_path / "first")}, False
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    # The client has read its environment already, so its constants are set instead.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def test_a_run_fetches_the_revision_that_it_was_trained_on(served, text, monkeypatch, cli):
    def logits():
        return smallforge.load("run").model(torch.tensor([[5, 6, 7]])).logits

    smallforge.finetune(NAME, text, output_dir="run", **SHORT)
    before = logits()
    served.commits[SECOND] = save_family("llama3", Path("second").absolute(), spread=0.1)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "another-machine")
    assert torch.equal(logits(), before)
    smallforge.export("run", "adapter", adapter=True)
    assert json.loads(Path("adapter/adapter_config.json").read_text())["revision"] == FIRST

    del served.commits[FIRST]
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "a-third-machine")
    outcome = cli("eval", "run")
    assert outcome.status == 2
    assert f"Revision {FIRST} of {NAME} cannot be had" in outcome.err
    assert "has changed since" in outcome.err


@pytest.mark.parametrize("command", ["finetune", "eval"])
def test_a_gated_model_says_to_ask_for_access(served, text, cli, command):
    served.gated = True
    outcome = cli(command, NAME, dataset=text)
    assert outcome.status == 2
    assert f"Ask for access at {constants.ENDPOINT}/{NAME}" in outcome.err
    assert "Check the path" not in outcome.err


def test_the_kaggle_secret_opens_a_gated_model(served, text, monkeypatch):
    class UserSecretsClient:
        def get_secret(self, name):
            return {"HF_TOKEN": f"{SECRET}\n"}[name]

    kaggle = types.ModuleType("kaggle_secrets")
    kaggle.UserSecretsClient = UserSecretsClient
    monkeypatch.setitem(sys.modules, "kaggle_secrets", kaggle)
    served.gated = True
    smallforge.finetune(NAME, text, output_dir="run", **SHORT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "another-machine")
    smallforge.export("run", "adapter", adapter=True)
    files = [file for top in ("run", "adapter") for file in Path(top).rglob("*") if file.is_file()]
    assert not any(SECRET.encode() in file.read_bytes() for file in files)


def test_lora_on_a_lora_run_keeps_its_adapters_and_no_merged_copy(served, text):
    ids = torch.tensor([[5, 6, 7]])
    smallforge.finetune(NAME, text, output_dir="tuned", lr=0.05, **SHORT)
    first = smallforge.load("tuned").model(ids).logits
    assert not torch.allclose(smallforge.load(NAME).model(ids).logits, first, atol=1e-3)
    smallforge.finetune("tuned", text, output_dir="second", lr=1e-12, **SHORT)
    kept = load_file("second/base/model.safetensors")
    assert kept.keys() == load_file("tuned/best/model.safetensors").keys()
    shutil.rmtree("tuned")
    assert smallforge.resume("second", max_steps=2).steps == 2
    torch.testing.assert_close(smallforge.load("second", merge=True).model(ids).logits, first)


def test_resuming_from_the_hub_refuses_a_folder_with_another_run(served, trained, text, cli):
    served.commits[SECOND] = trained
    smallforge.train(text, output_dir="other", max_steps=1, **TINY | {"seq_len": 8})
    outcome = cli("resume", NAME, output_dir="other", max_steps=2)
    assert outcome.status == 2 and "another run" in outcome.err and "seq_len" in outcome.err
    assert log_of("other")[-1]["step"] == 1
    shutil.copytree(trained, "same")
    assert smallforge.resume(NAME, output_dir="same", max_steps=61).steps == 61
