"""The tasks. The first that claims a run gets it."""

from smallforge.config.settings import Settings
from smallforge.data.stored import Corpus
from smallforge.system.errors import InputError
from smallforge.tasks.chat import Chat
from smallforge.tasks.task import Task
from smallforge.tasks.text import Patterns, Text
from smallforge.tasks.translation import Translation

TASKS: list[Task] = [
    Text(),
    Patterns(),
    Chat(),
    Translation(),
]


def task_for(settings: Settings, corpus: Corpus) -> Task:
    return next(task for task in TASKS if task.claims(settings, corpus))


def task_named(name: str) -> Task:
    for task in TASKS:
        if task.name == name:
            return task
    raise InputError(f"The run's task, {name}, is not one that this smallforge knows. Upgrade it.")
