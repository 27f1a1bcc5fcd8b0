"""No value of any setting gives a traceback."""

import tempfile
from contextlib import suppress

from helpers import prose
from hypothesis import example, given, settings
from hypothesis import strategies as st

import smallforge
from smallforge.config.settings import FIELDS
from smallforge.models.specs import spec_of

SLOW = {"output.wandb", "output.tensorboard", "training.compile"}
KEYS = [("gpt", key) for key in FIELDS if key not in SLOW | {"output.dir"}] + [
    (model, f"model.{key}")
    for model in ("gpt", "cozet", "ripple", "tmt", "lumia")
    for key in sorted(spec_of(model).options)
]
# Sizes in between are lawful, and take their time and memory.
# No text has a slash, with which it could name something on the Hub.
VALUES = (
    st.integers(-3, 9)
    | st.integers(min_value=2**31)
    | st.floats().filter(lambda value: not 9 < value < 2**31)
    | st.sampled_from([10**400, str(10**400), "inf", "nan", "a\0b", "\udcff", "x" * 5000, 1e30])
    | st.text(st.characters(exclude_characters="/*?[.~"), max_size=4).filter(
        lambda t: not t.isdigit()
    )
    | st.sampled_from([None, True, [], [1, 2], {"a": 1}])
)
TEXT = [{"text": line} for line in prose(60).splitlines()]


@settings(max_examples=150)
@given(st.sampled_from(KEYS), VALUES)
@example(("gpt", "model.feed_forward"), str(10**400))
@example(("gpt", "training.epochs"), 1e308)
@example(("gpt", "training.max_minutes"), 1e308)
@example(("gpt", "optimizer.lr"), 1e30)
@example(("gpt", "training.epochs"), 1e30)
@example(("gpt", "training.max_minutes"), 1e30)
@example(("gpt", "optimizer.weight_decay"), 1e30)
@example(("gpt", "lora.alpha"), 1e30)
@example(("gpt", "training.batch_size"), 2**62)
def test_a_value_trains_or_gets_a_message(place, value):
    model, key = place
    small = {"model.layers": 1, "model.width": 16, "lora.enabled": key.startswith("lora.")}
    length = {"max_tokens": 1} if key == "training.max_steps" else {"max_steps": 1}
    options = {"tokenizer": "char", "batch_size": 2, "seq_len": 8, "set": small | {key: value}}
    reported = (smallforge.SmallforgeError, OSError)  # the command line prints these as messages
    with tempfile.TemporaryDirectory() as folder, suppress(*reported):
        result = smallforge.train(TEXT, model=model, output_dir=folder, **length, **options)
        assert result.steps == 1
