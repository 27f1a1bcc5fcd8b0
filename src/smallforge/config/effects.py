"""Names the flags and settings that the user gave, and that have no effect.

It is a warning and no error, because programs that pass them have to keep working.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from smallforge.config import scopes
from smallforge.config.request import Request
from smallforge.config.scopes import ALWAYS, Scope
from smallforge.config.settings import Settings
from smallforge.system.console import log
from smallforge.system.peers import process_count

Situation = Mapping[str, Any]
"""What is known, by the names in `Condition.fact`. A condition on anything else holds."""
Unused = dict[str, str]
"""The reason, by the name that the user wrote."""


def scope_of(key: str) -> Scope:
    return scopes.SETTINGS.get(key) or scopes.ARCHITECTURE_OPTIONS.get(key, ALWAYS)


def machine_situation() -> dict[str, Any]:
    return {"several_processes": process_count() > 1}


def situation_of(settings: Settings) -> dict[str, Any]:
    """What the settings alone say. A custom model may mean anything by its options."""
    return {k: v for k, v in settings.flat().items() if not k.startswith("model.")} | {
        "several_datasets": len(settings.data.datasets) > 1,
        **machine_situation(),
        "evaluates": settings.evaluation.every > 0 or settings.evaluation.each_epoch,
    }


def unused_settings(request: Request, *situations: Situation, command: str = "") -> Unused:
    """Those that have no effect in any of the situations, such as a comparison's entrants."""
    found: Unused = {}
    for key, name in request.typed.items():
        if not key.startswith(scopes.READS.get(command, "")):
            found[name] = f"on {command}"
        elif situations and all(reasons := [_why_not(scope_of(key), s) for s in situations]):
            found[name] = reasons[0]
    return found


def unused_flags(command: str, given: Iterable[str], situation: Situation) -> Unused:
    """`given` are spelled as on the command line."""
    declared = scopes.COMMANDS.get(command, {})
    reasons = {flag: _why_not(declared.get(flag, ALWAYS), situation) for flag in given}
    return {flag: reason for flag, reason in reasons.items() if reason}


def _why_not(scope: Scope, situation: Situation) -> str:
    failed = (c for c in scope if c.fact in situation and not c.test(situation[c.fact]))
    return next((condition.otherwise for condition in failed), "")


def warn(unused: Unused) -> None:
    """One line for each reason."""
    names = defaultdict(list)
    for name, reason in unused.items():
        names[reason].append(name)
    for reason, (*others, last) in names.items():
        subject = f"{', '.join(others)} and {last} have" if others else f"{last} has"
        log.warning("%s no effect %s.", subject, reason)
