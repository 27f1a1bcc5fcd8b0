"""Writes llguidance's grammar for a JSON schema or a list of labels.

llguidance compiles a schema by itself, but only with its keys in one order, and it cannot hold a
value to a piece of the prompt. So plain objects and lists are spelled out here. Every other part of
a schema is left to llguidance.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from smallforge.inference.schemas.key_order import ANY_ORDER, Schema, branches
from smallforge.runs.call_settings import CallSettings

KeyPath = tuple[str, ...]
_NOTES = {"title", "description", "default", "examples", "$comment", "$schema", "$id"}
_DEFINITIONS = ("$defs", "definitions")
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", ANY_ORDER}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_SPACE = r"(\x20|\x0A[\x20\x09]{0,32})"
"""Where whitespace is free it is still bounded, or a model could write nothing else."""
_WORD = re.compile(r"\d+|[^\W\d_\u0e00-\U0010ffff]+|.", re.DOTALL)
"""In scripts that put no spaces between words, a piece may begin at any character."""
_BITS = 64
"""llguidance remembers this many keys of an object. Any further ones could be written twice."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def labels_grammar(labels: Sequence[str]) -> str:
    return f"answer: LABEL\nLABEL: {' | '.join(map(literal, labels))}"


def pieces_grammar(text: str) -> str:
    """The terminal `PIECE`: a JSON string of whole words of `text`, with or without \\u escapes."""
    words = _WORD.findall(text)
    spellings = {
        json.dumps({"substring_chunks": [json.dumps(w, ensure_ascii=escape)[1:-1] for w in words]})
        for escape in (False, True)
    }
    pieces = " | ".join(f"%regex {each}" for each in sorted(spellings))
    return f'PIECE: "\\"" (({pieces}) & /[^ ]((?s:.*)[^ ])?/) "\\""'


class SchemaGrammar:
    """The rules for the schema of `call`. Copied fields use the terminal `PIECE`."""

    def __init__(self, call: CallSettings) -> None:
        schema = call.json_schema or {}
        self._copied = set(map(tuple, call.copied_fields))
        self._definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
        self._options: dict[str, Any] = {"json_allow_general_unicode_escapes": True}
        self._rules: dict[str, str] = {}
        self._lines: list[str] = []
        self._space = "" if call.json_separators else f"{_SPACE}?"
        if call.json_separators:
            comma, colon = call.json_separators
            self._options |= {"item_separator": comma, "key_separator": colon}
            self._options["whitespace_flexible"] = False
            self._comma, self._colon = literal(comma), literal(colon)
        else:
            self._options["whitespace_pattern"] = _SPACE
            self._comma, self._colon = f"/,{self._space}/", r"/:\x20?/"
        if _OTHER_REFERENCE.search(json.dumps(schema)):  # a part of it would lose its target
            answer = self._compiled(schema)
        else:
            options = branches(schema, call.keys_by_choice).values()
            answer = " | ".join(self._value(branch, ()) for branch in options)
        self.text = "\n".join([f"answer: {answer}", *self._lines])

    def _rule(self, body: str) -> str:
        if body not in self._rules:
            self._rules[body] = f"rule{len(self._rules)}"
            self._lines.append(f"{self._rules[body]}: {body}")
        return self._rules[body]

    def _compiled(self, schema: Any) -> str:
        schema = {} if schema is True else schema
        if isinstance(schema, dict):
            schema = self._definitions | schema | {"x-guidance": self._options}
        return self._rule(f"%json {json.dumps(schema)}")

    def _value(self, schema: Any, path: KeyPath) -> str:
        if not isinstance(schema, dict):
            return self._compiled(schema)
        keywords, kind = schema.keys() - _NOTES - set(_DEFINITIONS), schema.get("type")
        options = None
        if keywords == {"anyOf"}:
            options = schema["anyOf"]
        elif keywords == {"type"} and isinstance(kind, list):
            options = [{"type": each} for each in kind]
        if options and isinstance(options, list):
            return self._rule(" | ".join(self._value(each, path) for each in options))
        if kind == "string" and keywords == {"type"} and path in self._copied:
            return "PIECE"
        if kind == "string" and keywords == {"type", "enum"} and _are_texts(schema["enum"]):
            return self._rule(" | ".join(map(_spellings, schema["enum"])))
        if kind == "array" and keywords == {"type", "items"}:
            item = self._value(schema["items"], path)
            return self._rule(self._between("[", f"{item} ({self._comma} {item})*", "]", True))
        if kind == "object" and keywords <= _OBJECT_KEYWORDS and _lists_its_keys(schema):
            return self._object(schema, path)
        return self._compiled(schema)

    def _between(self, opening: str, inner: str, closing: str, may_be_empty: bool) -> str:
        filled = f"/\\{opening}{self._space}/ {inner} /{self._space}\\{closing}/"
        return f'{filled} | "{opening}{closing}"' if may_be_empty else filled

    def _object(self, schema: Schema, path: KeyPath) -> str:
        required, any_order = schema.get("required", []), schema.get(ANY_ORDER, [])
        members = {
            key: f"{_spellings(key)} {self._colon} {self._value(each, (*path, key))}"
            for key, each in schema["properties"].items()
        }
        free = sorted((key for key in members if key in any_order), key=lambda k: k not in required)
        needed = sum(key in required for key in free)
        # From the last key backwards: `some` writes at least one of the keys from here on.
        some = self._in_any_order([members[key] for key in free], needed) if free else None
        may_be_empty = not needed
        for key in reversed([key for key in members if key not in any_order]):
            rest = f"({self._comma} {some}){'?' * may_be_empty}" if some else ""
            skipped = f" | {some}" if some and key not in required else ""
            some = self._rule(f"{members[key]} {rest}{skipped}")
            may_be_empty &= key not in required
        return self._rule(self._between("{", some or "", "}", may_be_empty))

    def _in_any_order(self, members: list[str], required: int) -> str:
        """Each member at most once. A bit of the rules' parameter says that it was written."""
        one, more = f"one{len(self._lines)}", f"more{len(self._lines)}"
        choices = [
            f"{member} {more}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(members[:_BITS])
        ] + [f"{member} {more}::_" for member in members[_BITS:]]
        complete = f" %if is_ones([0:{min(required, _BITS)}])" if required else ""
        unfinished = f" %if not(is_ones([0:{len(members)}]))" if len(members) <= _BITS else ""
        self._lines.append(f"{one}::_ : " + "\n | ".join(choices))
        self._lines.append(f'{more}::_ : ""{complete}\n | {self._comma} {one}::_{unfinished}')
        return self._rule(f"{one}::0x0")


def _spellings(text: str) -> str:
    """A JSON string, with or without \\u escapes."""
    both = {literal(json.dumps(text, ensure_ascii=escape)) for escape in (False, True)}
    return f"({' | '.join(sorted(both))})"


def _are_texts(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(v, str) for v in values)


def _lists_its_keys(schema: Schema) -> bool:
    """Unless a schema asks for other keys, only those that it lists are written."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(properties, dict)
        and bool(properties)
        and False not in properties.values()
        and (required == [] or (_are_texts(required) and properties.keys() >= set(required)))
        and schema.get("additionalProperties", False) is False
    )
