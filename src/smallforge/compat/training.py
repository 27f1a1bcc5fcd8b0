"""The released ways to build a training loop, and to sum up a run."""

from typing import Any

from smallforge.config.plan import LoopPlan
from smallforge.config.settings import Settings
from smallforge.data.batching.batches import BatchLoader
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.jobs import result
from smallforge.models.language_model import LanguageModel
from smallforge.runs.folder import RunFolder
from smallforge.system.accelerator import Accelerator
from smallforge.tasks.task import Task
from smallforge.tasks.text import TextTask
from smallforge.training.loop import Loop
from smallforge.training.optim.schedule import Schedule


def init_loop(
    loop: Loop,
    model: LanguageModel,
    task: Task,
    feed: BatchLoader,
    vocabulary: Vocabulary,
    settings: Settings,
    machine: Accelerator,
    schedule: Schedule,
    expected_steps: int,
) -> None:
    plan = LoopPlan(settings, feed.micro_batches, steps=expected_steps)
    Loop.__init__(loop, plan, model, task, feed.examples, vocabulary, machine)
    loop.loader, loop.schedule = feed, schedule


def init_loop_without_task(
    loop: Loop,
    model: LanguageModel,
    feed: BatchLoader,
    vocabulary: Vocabulary,
    settings: Settings,
    machine: Accelerator,
    schedule: Schedule,
    expected_steps: int,
) -> None:
    """The first release had one objective, the loss of the next token."""
    init_loop(
        loop, model, TextTask(), feed, vocabulary, settings, machine, schedule, expected_steps
    )


def summarise(folder: RunFolder, seq_len: int, record: dict[str, Any]) -> result.Result:
    """The folder itself now supplies the other two."""
    return result.summarise(folder)
