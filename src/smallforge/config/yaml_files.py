"""YAML as people write it: `3e-4` is a number, `no` is a language, a repeated key is a mistake."""

import re
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from smallforge.system.errors import InputError
from smallforge.system.files import open_text

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 50_000


class _TooLarge(Exception):
    pass


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._sizes: dict[str | None, int] = {}
        self._opened: list[tuple[str | None, int]] = []
        self._count = 0

    def get_event(self) -> yaml.Event:
        """Count values as aliases would expand them. PyYAML builds none before the last event."""
        event = super().get_event()
        self._count += self._sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            self._opened.append((event.anchor, self._count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = self._opened.pop()
            self._sizes[anchor] = self._count - before
        if len(self._opened) > MAX_DEPTH or self._count > MAX_VALUES:
            raise _TooLarge
        return event

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,40})",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def parse_yaml(text: str, origin: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{origin} is longer than {MAX_CHARACTERS:,} characters.")
    try:
        return deepcopy(_parsed(text))
    except _TooLarge:
        raise InputError(
            f"{origin} is past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values."
        ) from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or error
        raise InputError(f"{origin}{place} is not valid YAML: {problem}.") from None


@lru_cache(maxsize=16)
def _parsed(text: str) -> Any:
    """PyYAML is slow, and one job reads a run's settings several times."""
    return yaml.load(text, _Loader)


def read_yaml(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        found = parse_yaml(file.read(MAX_CHARACTERS + 1), str(path))
    if not isinstance(found, dict | None):
        raise InputError(f"{path} should hold sections of settings, such as `training:`.")
    return found or {}


def dump_yaml(flat: dict[str, Any]) -> str:
    """Values by `section.key` as a config file."""
    sections: dict[str, dict[str, Any]] = {}
    for dotted, value in flat.items():
        section, _, key = dotted.partition(".")
        sections.setdefault(section, {})[key] = value
    return yaml.dump(sections, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Quotes a string exactly when `_Loader` would take it for something else."""

    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers
