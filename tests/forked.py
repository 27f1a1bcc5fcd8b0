"""The command in a process of its own, forked from one that has already imported torch.

This saves two seconds on each start. A test of the start itself uses `helpers.launch`.
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from helpers import as_flags, launch

_CAN_FORK = "forkserver" in multiprocessing.get_all_start_methods()


def fork(*arguments, **options):
    """Start a command, with the folder and the environment of the test."""
    if not _CAN_FORK:
        return launch(*arguments, **options)
    return _Forked([*map(str, arguments), *as_flags(options)])


class _Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments):
        context = multiprocessing.get_context("forkserver")
        # Libraries that read the environment on import, such as the Hub's client, stay out.
        context.set_forkserver_preload(["forked", "smallforge.jobs.execution"])
        self._folder = tempfile.TemporaryDirectory()
        self._files = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for file in self._files:
            file.touch()
        given = (arguments, dict(os.environ), self._files)
        self._process = context.Process(target=_carry_out, args=given)
        self._process.start()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()

    def communicate(self):
        self._process.join()
        return tuple(file.read_text("utf-8") for file in self._files)


def _carry_out(arguments, environment, files):
    from smallforge.cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    for descriptor, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY), descriptor)
    sys.argv = ["smallforge", *arguments]
    main()
