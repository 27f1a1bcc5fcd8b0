"""A run's schema and labels, in forms that llama.cpp can enforce while it decodes."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import combinations, takewhile

from smallforge.inference.schemas.key_order import ANY_ORDER, Schema, branches, portable
from smallforge.inference.schemas.order_cover import MOST_LISTED
from smallforge.runs.call_settings import CallSettings

_MOST_PASSES, _MOST_REPEATED = 6, 240
"""llama.cpp takes time in the square of the keys that one object lists, for each request."""
_OLLAMA_LEAST, _OLLAMA_PER_BYTE = 32_768, 4
"""Ollama cuts a schema's grammar off after this many bytes, or this many for each of its own."""
_PADDING = "Ollama cuts off a grammar that is four times as long as its schema. Keep these spaces:"


def llama_cpp_schema(call: CallSettings) -> Schema:
    """The schema with which llama.cpp and Ollama come nearest to the run's own decoding.

    They write keys only in the order in which an object lists them. So the answer becomes a choice
    among objects: one for each order of its keys, and for each value of the field that decides
    which keys can occur.
    """
    schema = call.json_schema or {}
    if _is_plain_object(schema) and (call.key_orders or not schema.get(ANY_ORDER)):
        orders = list(_orders(schema, call))
        if len(orders) > 1 or call.key_orders or _early_keys(orders[0], schema):
            schema = _any_of(orders, schema)
    return _padded(_with_repeats(schema))


def _is_plain_object(schema: Schema) -> bool:
    """It has only the keys that it lists, and they can move into an `anyOf` of their own."""
    is_closed = "properties" in schema and schema.get("additionalProperties") is False
    return is_closed and "anyOf" not in schema and '"#/properties' not in json.dumps(schema)


def _orders(schema: Schema, call: CallSettings) -> Iterator[Schema]:
    """The `properties` of each object that an answer may be."""
    free = schema.get(ANY_ORDER, ())
    for value, branch in branches(schema, call.keys_by_choice).items():
        properties = branch["properties"]
        fixed = [key for key in properties if key not in free]
        for order in call.key_orders.get(value, [[]]):
            yield {key: properties[key] for key in fixed + order}


def _early_keys(properties: Schema, schema: Schema) -> list[str]:
    """The optional keys that precede a required one."""
    keys, required = list(properties), schema.get("required", ())
    last = max((at for at, key in enumerate(keys) if key in required), default=0)
    return [key for key in keys[:last] if key not in required]


def _any_of(orders: list[Schema], schema: Schema) -> Schema:
    """llama.cpp writes required keys first, so an object can require only its leading keys.

    Where there is room, each set of early keys therefore gets an object that requires them too.
    Elsewhere the order is kept, and only a validator notices if a later key is missing.
    """
    if sum(map(len, orders)) > 2 * MOST_LISTED and len(orders) > 1:
        return schema
    required, early = set(schema.get("required", ())), [_early_keys(o, schema) for o in orders]
    size = sum(len(order) << len(keys) for order, keys in zip(orders, early, strict=True))
    objects = []
    for order, keys in zip(orders, early, strict=True):
        keys = keys if size <= 2 * MOST_LISTED else []
        for absent in (each for n in range(len(keys) + 1) for each in combinations(keys, n)):
            kept = {key: each for key, each in order.items() if key not in absent}
            leading = list(takewhile(required.union(keys).__contains__, kept))
            objects.append({"properties": kept, "required": leading, "additionalProperties": False})
    moved = ("properties", "additionalProperties", ANY_ORDER)
    return {key: each for key, each in schema.items() if key not in moved} | {"anyOf": objects}


def _padded(schema: Schema) -> Schema:
    size = _grammar_size(schema, len("alternative-000"))
    written = json.dumps(schema, separators=(",", ":"), ensure_ascii=False)
    lacking = size // _OLLAMA_PER_BYTE - len(written)
    is_cut = size > _OLLAMA_LEAST and lacking > 0
    return schema | {"$comment": _PADDING.ljust(lacking)} if is_cut else schema


def _grammar_size(part: object, name: int) -> int:
    """A bound on the bytes of llama.cpp's rules for `part`, whose name has `name` characters.

    A key has two rules, and each is named after its path, which is spelled out three times.
    """
    if isinstance(part, list):
        return sum(_grammar_size(each, name) for each in part)
    if not isinstance(part, dict):
        return 2 * len(json.dumps(part)) + 8
    keys = properties if isinstance(properties := part.get("properties"), dict) else {}
    size = sum(_grammar_size(v, name + 5) for k, v in part.items() if k != "properties")
    for key, each in keys.items():
        path = name + len(key.encode()) + 1
        size += 7 * path + 70 + _grammar_size(each, path)
    return size


def _with_repeats(schema: Schema) -> Schema:
    """The same schema, such that keys of free order come in nearly any order, but may repeat.

    llama.cpp writes keys in the order in which they are listed. Under `allOf` it joins the lists of
    all parts, and takes the keys inside an `anyOf` as optional. So the keys of free order are
    listed several times over, and an answer may go back to an earlier key at each repeat.
    """
    result = dict(schema)
    if isinstance(schema.get("items"), dict):
        result["items"] = _with_repeats(schema["items"])
    if "anyOf" in schema:
        result["anyOf"] = list(map(_with_repeats, schema["anyOf"]))
    if "properties" not in schema:
        return result
    properties = result["properties"] = {
        key: _with_repeats(each) if isinstance(each, dict) else each
        for key, each in schema["properties"].items()
    }
    if not (free := result.pop(ANY_ORDER, None)):
        return result
    passes = min(len(free), _MOST_PASSES, _MOST_REPEATED // len(free))
    if schema.get("additionalProperties") is not False or passes < min(len(free), 2):
        return portable(result | {ANY_ORDER: free})
    required = [key for key in properties if key in schema.get("required", ()) and key not in free]
    optional = [key for key in properties if key not in required and key not in free]

    def part(keys: list[str]) -> Schema:
        return {"properties": {key: properties[key] for key in keys}}

    lists = [{"anyOf": [part(keys)]} for keys in (optional, *[free] * passes) if keys]
    del result["properties"], result["additionalProperties"]
    return result | {"allOf": [part(required), *lists], "propertyNames": {"enum": list(properties)}}


def labels_gbnf(labels: Sequence[str]) -> str:
    """The labels as a GBNF grammar. Some tokenizers put a space before the first word."""
    escaped = (re.sub(r'["\\\x00-\x1f]', lambda c: f"\\x{ord(c[0]):02x}", each) for each in labels)
    return 'root ::= " "? ("' + '" | "'.join(escaped) + '")\n'
