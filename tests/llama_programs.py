"""llama.cpp's own programs: from the folder that `.ci/run` fills, or else from the PATH."""

import json
import os
import shutil
import socket
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from gguf import GGUFReader
from helpers import ROOT, wait_for

QUICK = ["--threads", "1", "--no-warmup"]
EXACT = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]


def search_path():
    path = os.pathsep.join([str(ROOT / ".llama.cpp/bin"), os.environ["PATH"]])
    if not shutil.which("llama-server", path=path):
        missing = "llama.cpp is not installed: see docs/contributing.md"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(missing)
    return path


def _output(*command):
    ran = subprocess.run(list(map(str, command)), capture_output=True, stdin=subprocess.DEVNULL)
    assert ran.returncode == 0, ran.stderr.decode(errors="replace")
    return ran.stdout.decode()


def tokenize(model, text):
    Path("prompt").write_bytes(text.encode())
    out = _output("llama-tokenize", "-m", model, "-f", "prompt", "--ids", "--no-escape")
    return json.loads(out)


def perplexity(model, text):
    """From its logits: llama-perplexity often exits before its log has the result. The text must
    have a multiple of four tokens."""
    Path("scored").write_bytes(text.encode())
    _output("llama-results", "-m", model, "-bf", "scored", "-o", "results", "-c", 256, "-t", 1)
    found = {tensor.name: torch.tensor(tensor.data) for tensor in GGUFReader("results").tensors}
    ids = found["tokens"].long()
    return F.cross_entropy(found["logits"].view(len(ids), -1)[:-1], ids[1:]).exp().item()


@contextmanager
def server(model):
    """Yields the address of a `llama-server` on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    command = ["llama-server", "-m", str(model), "--host", "127.0.0.1", "--port", str(port)]
    with open("server.log", "w") as log:
        process = subprocess.Popen(
            [*command, "-c", "256", "--parallel", "1", *QUICK, *EXACT], stdout=log, stderr=log
        )
    try:
        wait_for(lambda: _is_up(address), process)
        yield address
    finally:
        process.kill()
        process.wait()


def ask(address, route, **request):
    body = json.dumps(request).encode() if request else None
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{address}/{route}", body, timeout=60) as reply:
        return json.load(reply)


def _is_up(address):
    try:
        return ask(address, "health")["status"] == "ok"
    except OSError:
        return False
