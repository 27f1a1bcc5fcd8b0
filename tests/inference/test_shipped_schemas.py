"""The schema that llama.cpp gets allows the training answers, and no key twice."""

import random

import jsonschema
from hypothesis import given, settings
from hypothesis import strategies as st

from smallforge.inference.schemas.llama_cpp import llama_cpp_schema
from smallforge.inference.schemas.order_cover import key_orders
from smallforge.runs.call_settings import CallSettings

TEXT = {"type": "string"}


def closed(keys, required=(), free=()):
    schema = {"type": "object", "properties": dict.fromkeys(keys, TEXT), "required": list(required)}
    return schema | {"additionalProperties": False} | ({"x-any-order": list(free)} if free else {})


def can_write(schema, keys):
    """llama.cpp's rule: the required keys of one object, and then some of its others, in order."""
    for each in schema.get("anyOf", [schema]):
        required = [key for key in each["properties"] if key in each["required"]]
        others = iter([key for key in each["properties"] if key not in required])
        first, rest = list(keys[: len(required)]), keys[len(required) :]
        if first == required and all(key in others for key in rest):
            return True
    return False


@settings(max_examples=25, deadline=None)
@given(st.lists(st.lists(st.sampled_from("abcd"), unique=True), min_size=1, max_size=8))
def test_every_training_answer_can_be_written_and_no_key_twice(sequences):
    schema = closed("iabcd", "i", "abcd")
    answers = [dict.fromkeys(["i", *keys], "x") for keys in sequences] * 2
    call = CallSettings(json_schema=schema, key_orders=key_orders(answers, schema, {}))
    shipped = llama_cpp_schema(call)
    for answer in answers:
        assert can_write(shipped, list(answer))
        assert jsonschema.Draft202012Validator(shipped).is_valid(answer)
    assert not any(can_write(shipped, keys) for keys in ("iaba", "ibb", "ab", "ie"))


def test_each_choice_gets_its_own_keys_and_orders_that_are_near_those_seen():
    schema = closed("iabcd", "i", "abcd")
    by_choice = {"i": {"go": list("abci"), "halt": list("di")}}
    answers = [{"i": "go"} | dict.fromkeys(keys, "x") for keys in ("ab", "ba", "c")]
    orders = key_orders([*answers, {"i": "halt", "d": "x"}], schema, by_choice)
    call = CallSettings(json_schema=schema, keys_by_choice=by_choice, key_orders=orders)
    shipped = llama_cpp_schema(call)
    assert all(can_write(shipped, keys) for keys in ("icab", "ibca", "ibac", "id"))
    is_valid = jsonschema.Draft202012Validator(shipped).is_valid
    assert is_valid({"i": "halt", "d": "x"})
    assert not is_valid({"i": "go", "d": "x"})


def test_an_optional_key_keeps_its_place_before_a_required_one():
    shipped = llama_cpp_schema(CallSettings(json_schema=closed("abc", "b")))
    written = [keys for keys in ("abc", "ab", "b", "bc", "ba", "a", "") if can_write(shipped, keys)]
    assert written == ["abc", "ab", "b", "bc"]


def test_keys_in_ever_new_orders_are_left_free():
    keys, rng = list("abcdefghijkl"), random.Random(0)
    answers = [dict.fromkeys(rng.sample(keys, 9), "x") for _ in range(30)]
    assert key_orders(answers, closed(keys, free=keys), {}) == {}
