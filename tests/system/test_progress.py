"""Progress is shown in the way that suits where the program runs."""

import logging

import ipykernel  # noqa: F401  # as a script does that imports a library for notebooks

from smallforge.system.console import log, progress


def test_a_script_that_imports_jupyters_kernel_still_gets_plain_lines(caplog, capsys):
    with caplog.at_level(logging.INFO, log.name), progress("Training") as update:
        update(1.0, "step 9")
    assert "step 9" in caplog.text and not capsys.readouterr().out
