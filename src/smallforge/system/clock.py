"""A clock that stands still while the process is suspended, as by Ctrl-Z or a closed lid."""

import threading
import time

_TICK_SECONDS = 0.2
_SHORTEST_SUSPENSION = 1.0


class _Watch(threading.Thread):
    """A tick that comes late, with no processor time to show for it, marks a suspension."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.lock, self.suspended = threading.Lock(), 0.0
        self.last: tuple[float, float] | None = None

    def run(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self.tick()

    def tick(self) -> float:
        with self.lock:
            now, worked = time.perf_counter(), time.process_time()
            if self.last is None:
                self.start()
            elif (idle := now - self.last[0] - (worked - self.last[1])) > _SHORTEST_SUSPENSION:
                self.suspended += idle * self.is_alive()  # a forked child has no such thread
            self.last = now, worked
            return now - self.suspended


awake = _Watch().tick
"""Seconds from an arbitrary start."""


def awake_at(moment: float | None) -> float:
    """What `awake` read at a recent `time.monotonic()`, or reads now."""
    return awake() - (time.monotonic() - moment if moment else 0)
