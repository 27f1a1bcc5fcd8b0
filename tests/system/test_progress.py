"""Progress is shown in the way that suits where the program runs."""

import logging

import ipykernel  # noqa: F401  # as a script does that imports a library for notebooks

from smallforge.system import console


def test_a_script_that_imports_jupyters_kernel_still_gets_plain_lines(caplog, capsys, monkeypatch):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level(logging.INFO, console.log.name), console.progress("Training") as update:
        update(1.0, "step 9")
    assert "step 9" in caplog.text and not capsys.readouterr().out
