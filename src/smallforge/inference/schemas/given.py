"""The schema that a user gives with `--schema`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from smallforge.inference.schemas.key_order import Schema, in_order_of
from smallforge.models.huggingface.encoder import Encoder
from smallforge.runs.loading.outside import Opened
from smallforge.system.errors import InputError
from smallforge.system.files import open_text

GivenSchema = str | os.PathLike[str] | Mapping[str, Any] | Literal[False] | None
"""A file or a schema. None keeps the model's own, and False or "none" leaves answers free."""
MAX_CHARACTERS, MAX_NESTING = 5_000_000, 64
_SAYS_WHAT_IT_IS = {
    "type",
    "properties",
    "items",
    "enum",
    "const",
    "$ref",
    "anyOf",
    "oneOf",
    "allOf",
}


def with_schema(opened: Opened, given: GivenSchema) -> Opened:
    """The same model, with its answers held to `given`."""
    if given is None:
        return opened
    if not opened.can_generate or isinstance(opened.model, Encoder):
        raise InputError(f"{opened.name} writes no answers to prompts. Leave --schema out.")
    call, schema = opened.call, None
    if given is not False and given != "none":
        schema = read_schema(given)
        is_tuned = opened.folder and opened.settings.training.task != "text"
        if call.json_schema or is_tuned:  # forcing another order than it learnt would cost accuracy
            schema = in_order_of(schema, call.json_schema or {})
    changes: dict[str, Any] = {"json_schema": schema, "labels": [], "copied_fields": []}
    changes |= {"keys_by_choice": {}, "key_orders": {}}
    return opened._replace(call=call.model_copy(update=changes))


def schema_file(given: GivenSchema) -> str | os.PathLike[str] | None:
    """The file that `given` names, which no output may replace."""
    return given if isinstance(given, str | os.PathLike) else None


def read_schema(given: str | os.PathLike[str] | Mapping[str, Any]) -> Schema:
    name = "The schema" if isinstance(given, Mapping) else os.fspath(given)
    try:
        schema = json.loads(json.dumps(given) if isinstance(given, Mapping) else _text_of(name))
    except json.JSONDecodeError as error:
        raise InputError(f"{name}, line {error.lineno} is not valid JSON: {error.msg}.") from None
    except (RecursionError, TypeError, ValueError):
        raise InputError(f"{name} is not plain JSON, or is nested too deeply.") from None
    if not isinstance(schema, dict) or not schema.keys() & _SAYS_WHAT_IT_IS:
        raise InputError(
            f"{name} is no JSON schema. One looks like "
            '{"type": "object", "properties": {"city": {"type": "string"}}}.'
        )
    level: list[Any] = [schema]
    for _ in range(MAX_NESTING):
        holders = (each for each in level if isinstance(each, dict | list))
        level = [v for each in holders for v in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise InputError(f"{name} is nested more than {MAX_NESTING} levels deep. Simplify it.")
    return schema


def _text_of(name: str) -> str:
    if not os.path.exists(path := Path(name).expanduser()) or path.is_dir():
        raise InputError(f"There is no file {name[:200]}. Check the path given to --schema.")
    with open_text(path, "utf-8") as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{name} has more than {MAX_CHARACTERS:,} characters. Simplify it.")
    return text
