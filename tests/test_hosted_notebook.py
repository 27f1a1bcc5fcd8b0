import re
import zipfile
from pathlib import Path

import nbformat
import pytest
from helpers import ROOT, TINY, log_of, prose
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError

OPTIONS = TINY | {"max_steps": 20, "save_every": 5, "log_every": 5}
DIE_AT_STEP_12 = """
from smallforge.training.saving import Saving
save = Saving.on_step
Saving.on_step = lambda self, loop: os._exit(9) if loop.state.step == 12 else save(self, loop)
"""


def run_notebook(settings, without=None):
    notebook = nbformat.read(ROOT / "examples/colab_or_kaggle.ipynb", as_version=4)
    notebook.cells = [cell for cell in notebook.cells if cell.id != without]
    cells = {cell.id: cell for cell in notebook.cells}
    cells["settings"].source += f"\nOPTIONS = {OPTIONS}\n{settings}"
    NotebookClient(notebook, timeout=300).execute()
    return {
        name: "".join(output.get("text", "") for output in cell.get("outputs", ()))
        for name, cell in cells.items()
    }


def test_the_notebook_goes_from_a_file_to_an_export_through_a_lost_runtime(monkeypatch, tmp_path):
    Path("data.txt").write_text(prose())
    with pytest.raises(DeadKernelError):
        run_notebook(DIE_AT_STEP_12, without="doctor")
    monkeypatch.setenv("SMALLFORGE_CACHE", str(tmp_path / "cache of the new runtime"))
    printed = run_notebook("")
    assert re.search(r"pass +resume", printed["doctor"])
    assert "from step 10" in printed["train"] and printed["try"].strip()
    assert [row["step"] for row in log_of("run")] == [5, 10, 15, 20]
    with zipfile.ZipFile("run.zip") as archive:
        assert {"config.json", "model.safetensors", "tokenizer.json"} <= set(archive.namelist())
