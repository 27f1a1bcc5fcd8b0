"""Messages and progress, on standard error. `logging.getLogger("smallforge")` controls both."""

import html
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

log = logging.getLogger("smallforge")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 5.0
pipe_closed = threading.Event()
"""Set once the reader of standard error has gone. A run then saves and stops."""


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        try:
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)
        except OSError as error:  # a message is never worth the work that raising here would lose
            if isinstance(error, BrokenPipeError):
                pipe_closed.set()
                discard_output(sys.stderr)


def discard_output(stream: TextIO) -> None:
    """For a stream that nobody reads any more, on which every write would fail."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


log.addHandler(_Handler())
log.setLevel(log.level or logging.INFO)
log.propagate = False


@contextmanager
def quietly(least: int = logging.WARNING) -> Iterator[None]:
    """Only warnings, or only messages from the level `least`, for a run that is one of many."""
    level = log.level
    log.setLevel(max(level, least))
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def each_warning_once() -> Iterator[None]:
    """For many runs on the same data, which would all say the same of it."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(said)
        said.add(record.getMessage())
        return record.levelno != logging.WARNING or len(said) > before

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


Update = Callable[[float, str], None]


@contextmanager
def progress(label: str) -> Iterator[Update]:
    """Yield `update(share done, detail)`: a bar on a terminal, and plain lines elsewhere."""
    if _in_notebook() and log.isEnabledFor(logging.INFO):
        yield from _notebook_bar(label)
        return
    if not sys.stderr.isatty() or not log.isEnabledFor(logging.INFO):
        yield _line_writer(label)
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = (label, BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=1.0)
        yield lambda share, detail: bar.update(task, completed=share, description=detail)


def _in_notebook() -> bool:
    """A script may import Jupyter's packages too, but it runs in no kernel."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def _notebook_bar(label: str) -> Iterator[Update]:
    """One output that is rewritten in place, which needs no widgets."""
    from IPython.display import DisplayHandle

    handle, last = DisplayHandle(), 0.0

    def update(share: float, detail: str) -> None:
        nonlocal last
        if time.monotonic() - last >= 0.25:
            markup = f'{label} <progress value="{share:.3f}"></progress> {html.escape(detail)}'
            (handle.update if last else handle.display)({"text/html": markup}, raw=True)
            last = time.monotonic()

    yield update
    if last:
        handle.update({"text/html": ""}, raw=True)


def _line_writer(label: str) -> Update:
    last = time.monotonic()

    def update(share: float, detail: str) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            log.info("%s %3.0f%%  %s", label, 100 * min(share, 1), detail)

    return update


def table(rows: list[list[str]]) -> str:
    """Rows of text in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
    )


def counted(count: float, noun: str) -> str:
    """Such as `1 step`, `1,200 steps` or `2.5 epochs`."""
    number = f"{count:,.0f}" if count >= 100 else f"{float(f'{count:.3g}'):g}"
    return f"{number} {noun}{'s' * (number != '1')}"


def megabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
