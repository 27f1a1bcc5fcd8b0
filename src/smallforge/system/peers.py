"""Notices when a process on another machine is lost, so that this one does not wait for it.

A timeout on the collectives cannot do this. They may rightly wait for many minutes while the
first rank uploads or saves. So each process counts up in the store of `torchrun` from a thread,
and watches the count of the next rank.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from smallforge.system.errors import InputError, SmallforgeError

TIMEOUT_VARIABLE = "SMALLFORGE_PEER_TIMEOUT"
_DEFAULT_SECONDS = "60"
_FIRST_SIGN_FACTOR = 5
"""A machine may take this many times as long to start, for example to import torch."""
_BEAT_SECONDS = 1.0
_FINISHED = b"finished"
_BROKEN_LINK = ("closed by peer", "reset by peer", "Broken pipe", "Timed out waiting", "NCCL")


def process_count() -> int:
    """How many processes `torchrun` has started for this run, on all machines together."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def spans_machines() -> bool:
    ranks = process_count()
    return ranks > 1 and int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) != ranks


@contextmanager
def watching_peers(advice: Callable[[], str]) -> Iterator[None]:
    """End with a message if another rank dies, or if its machine falls silent."""
    heartbeat = _Heartbeat(advice) if spans_machines() else None
    try:
        yield
    except RuntimeError as error:
        cause = next((words for words in _BROKEN_LINK if words in str(error)), None)
        if cause is None or process_count() == 1:
            raise
        detail = str(error).strip() if cause == "NCCL" else cause.lower()
        raise SmallforgeError(
            f"The connection to another process of this run broke ({detail}). {advice()}"
        ) from None
    else:
        if heartbeat:
            heartbeat.finish()
    finally:
        if heartbeat:
            heartbeat.stopped.set()


class _Heartbeat:
    def __init__(self, advice: Callable[[], str]) -> None:
        seconds = os.environ.get(TIMEOUT_VARIABLE, _DEFAULT_SECONDS)
        if not seconds.isdecimal() or int(seconds) < 3:
            raise InputError(f"{TIMEOUT_VARIABLE} must be a whole number of seconds, at least 3.")
        self._seconds, self._advice = int(seconds), advice
        self._rank = int(os.environ["RANK"])
        self._peer = (self._rank + 1) % process_count()
        self._seen: bytes | None = None
        self._finishing, self.stopped = threading.Event(), threading.Event()
        # A call to the store can hang on a cut link, so a second thread keeps the time.
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._beating.start()
        threading.Thread(target=self._watch, daemon=True).start()

    def finish(self) -> None:
        """Tell the watching rank that the silence to come is no fault."""
        self._finishing.set()
        self._beating.join(3 * _BEAT_SECONDS)

    def _beat(self) -> None:
        import torch.distributed as dist

        with suppress(RuntimeError):  # a store that is gone shows as silence
            server = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            store, beats = dist.PrefixStore(f"smallforge/heartbeat/{attempt}", server), 0
            while not (self._finishing.wait(_BEAT_SECONDS) or self.stopped.is_set()):
                store.set(str(self._rank), str(beats := beats + 1))
                if store.check([str(self._peer)]):
                    self._seen = store.get(str(self._peer))
            if self._finishing.is_set():
                store.set(str(self._rank), _FINISHED.decode())

    def _watch(self) -> None:
        # Waits are counted instead of clock time, so a suspended machine blames nobody.
        last, silent = None, 0.0
        while not self.stopped.wait(_BEAT_SECONDS) and self._seen != _FINISHED:
            last, silent = self._seen, silent + _BEAT_SECONDS if self._seen == last else 0.0
            if silent >= self._seconds * (1 if last else _FIRST_SIGN_FACTOR):
                print(
                    f"error: Rank {self._peer} has not answered for {silent:.0f} seconds. Its "
                    f"machine has stopped, or the network has failed. {self._advice()}",
                    file=sys.stderr,
                    flush=True,
                )
                os._exit(1)  # the main thread is inside a collective, which nothing interrupts
