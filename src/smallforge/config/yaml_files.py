"""YAML as people write it: `3e-4` is a number, `no` is a language, a repeated key is a mistake."""

import re
from pathlib import Path
from typing import Any

import yaml

from smallforge.system.errors import InputError
from smallforge.system.files import open_text

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 50_000


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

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
        _refuse_large(text, origin)
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or error
        raise InputError(f"{origin}{place} is not valid YAML: {problem}.") from None


def _refuse_large(text: str, origin: str) -> None:
    """Count values as aliases would expand them, without building any."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(text, _Loader):
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        if len(opened) > MAX_DEPTH or count > MAX_VALUES:
            raise InputError(
                f"{origin} is past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values."
            )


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
