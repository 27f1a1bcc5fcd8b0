"""How a trained model is to be called, so that it is used and exported as it was scored."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

EXPORTED_CALL = "smallforge_call"
"""The key under which an export's `config.json` holds its call settings."""
SAMPLING_TEMPERATURE = 0.8


class CallSettings(BaseModel):
    """The defaults of `chat`, `generate`, `translate`, `eval` and `predict` for one model.

    A run of an earlier release recorded none, and gets the default of every field.
    """

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    task: str | None = None
    """What it learnt, as `--task` names it."""
    system: str | None = None
    """The system message that every training row had."""
    temperature: Annotated[float, Field(ge=0)] = SAMPLING_TEMPERATURE
    """0 is greedy, for a task that has one right answer."""
    stop_tokens: list[str] = Field(default_factory=list)
    """The tokens that end an answer, as the tokenizer spells them."""
    max_new_tokens: Annotated[int, Field(gt=0)] | None = None
    """Room for the longest training answer, with a margin. None for prose, which has no
    natural length."""
    context: Annotated[int, Field(gt=0)] | None = None
    """The longest sequence that it was trained for, in tokens."""
    beam: Annotated[int, Field(gt=0)] | None = None
    """The beam with which a translator is scored."""
    source_lang: str | None = None
    target_lang: str | None = None
    source_prefix: str | None = None
    """The instruction before each source sentence, where the user gave one."""
    json_schema: dict[str, Any] | None = None
    """The JSON schema that answers are held to. Its properties are in the order of training."""
    json_separators: Annotated[list[str], Field(min_length=2, max_length=2)] | None = None
    """What the training answers put between items and after keys, as `json.dumps` takes them.
    None if their whitespace followed no such rule."""
    copied_fields: list[list[str]] = Field(default_factory=list)
    """The keys that lead to each field whose values are pieces of the prompt."""
    keys_by_choice: dict[str, dict[str, list[str]]] = Field(default_factory=dict)
    """For a field such as an intent, the keys that an answer can have beside each of its values."""
    key_orders: dict[str, list[list[str]]] = Field(default_factory=dict)
    """Orders that the keys of free order can have in llama.cpp, for each value of that field, or
    under "" if there is none."""
    labels: list[str] = Field(default_factory=list)
    """If there are any, every answer is one of them."""
    keeps_turns: bool = True
    """Whether `chat` shows it the earlier turns. A classifier answers each message alone."""
    calibration: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """The scale and shift that turn the probability of an answer into a confidence."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    def as_dict(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        return self.model_dump(exclude_defaults=True)
