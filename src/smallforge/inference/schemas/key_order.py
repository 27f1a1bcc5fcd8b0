"""The order of an object's keys, which JSON Schema leaves open and a trained model does not.

Keys come in the order of `properties`, as most runtimes have it. Those that an object lists under
`x-any-order` come last, in any order. That suits answers whose keys follow the order of the text.
"""

import re
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]
ANY_ORDER = "x-any-order"


def in_order_of(schema: Schema, trained: Schema) -> Schema:
    """`schema` with its keys in the order of `trained`. Other keys may come in any order."""
    result = dict(schema)
    trained = next(
        (e for e in trained.get("anyOf", ()) if e.get("type") == schema.get("type")), trained
    )
    if isinstance(properties := schema.get("properties"), dict):
        known, free = trained.get("properties", {}), trained.get(ANY_ORDER, ())
        fixed = [key for key in known if key in properties and key not in free]
        result[ANY_ORDER] = [key for key in properties if key not in fixed]
        result["properties"] = {
            key: in_order_of(each, known.get(key, {})) if isinstance(each, dict) else each
            for key in fixed + result[ANY_ORDER]
            for each in [properties[key]]
        }
    if isinstance(items := schema.get("items"), dict):
        result["items"] = in_order_of(items, trained.get("items", {}))
    return result


def branches(schema: Schema, keys_by_choice: dict[str, dict[str, list[str]]]) -> dict[str, Schema]:
    """A schema for each value of the choice, with only the keys that go with that value.

    Without a choice, the schema itself stands under "".
    """
    return {
        value: schema
        | {
            "properties": {key: each for key, each in schema["properties"].items() if key in keys}
            | {choice: {"type": "string", "enum": [value]}}
        }
        for choice, by_value in keys_by_choice.items()
        for value, keys in by_value.items()
    } or {"": schema}


def portable(schema: Schema) -> Schema:
    """The schema for a runtime that writes `properties` in order, as llama.cpp does.

    Keys of any order become additional properties, whose order such a runtime leaves open. It then
    no longer checks their names, though a validator still does.
    """
    result = _with_children(schema, portable)
    if not (free := result.pop(ANY_ORDER, None)):
        return result
    properties = result["properties"]
    kinds: list[Schema] = []
    for key in free:
        kinds += [properties[key]] * (properties[key] not in kinds)
    if {"type": "string"} in kinds:
        kinds = [kind for kind in kinds if kind.get("type") != "string" or "enum" not in kind]
    return result | {
        "properties": {key: each for key, each in properties.items() if key not in free},
        "patternProperties": {f"^{_escaped(key)}$": properties[key] for key in free},
        "propertyNames": {"enum": list(properties)},
        "additionalProperties": kinds[0] if len(kinds) == 1 else {"anyOf": kinds},
    }


def _escaped(key: str) -> str:
    """`re.escape` also escapes characters that JavaScript's expressions forbid to be escaped."""
    return re.sub(r"[\\^$.*+?()[\]{}|]", r"\\\g<0>", key)


def _with_children(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    result = dict(schema)
    if "properties" in schema:
        result["properties"] = {key: change(each) for key, each in schema["properties"].items()}
    if "items" in schema:
        result["items"] = change(schema["items"])
    if "anyOf" in schema:
        result["anyOf"] = list(map(change, schema["anyOf"]))
    return result
