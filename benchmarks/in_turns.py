"""Runs smallforge from a given source, and takes turns with other such runs.

    python benchmarks/in_turns.py LOCK_FILE SOURCE_FOLDER ARGUMENT...

A shared machine's speed drifts within minutes. Runs that swap every second meet the same drift,
and the wait for a turn is no part of their `train_seconds`.
"""

import fcntl
import runpy
import sys
import time

TURN_SECONDS = 1.0


def main(lock_file: str, source: str, *arguments: str) -> None:
    sys.path.insert(0, source)
    with open(lock_file, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        from smallforge.training.loop import Loop

        run = Loop.run

        def run_in_turns(loop: Loop, callbacks: list) -> None:
            step, since = loop.train_step, 0.0

            def step_in_turn() -> dict:
                nonlocal since
                if time.monotonic() - since > TURN_SECONDS:
                    time.sleep(0.02)  # until this process's idle threads stop spinning
                    fcntl.flock(lock, fcntl.LOCK_UN)
                    time.sleep(0.01)  # until another has the lock
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    since = time.monotonic()
                return step()

            loop.train_step = step_in_turn
            run(loop, callbacks)

        Loop.run, sys.argv[1:] = run_in_turns, arguments
        runpy.run_module("smallforge", run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
