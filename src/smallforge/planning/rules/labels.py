"""The rules for data that has a label or fields for each text."""

from smallforge.config.request import Request, under
from smallforge.data.readers.columns import first_columns
from smallforge.data.rows.labelled import label_columns
from smallforge.data.rows.row import column_name
from smallforge.models.specs import ModelSpec
from smallforge.system.console import log

_OWN_SHAPES = {"messages", "conversations", "completion", "instruction", "chosen"}
"""A row with one of these columns says by itself what its answer is."""


def choose_label_columns(draft: Request, spec: ModelSpec) -> Request:
    """Finds the columns of the text and the label, for an encoder or for `--task labels`."""
    task = draft.training.task
    if spec.is_encoder or task == "labels":
        draft = draft.add("data", {"data.stratify": True})
    return find_label_columns(draft, spec.is_encoder or task in ("labels", "fields"))


def find_label_columns(draft: Request, wanted: bool) -> Request:
    """Unless they are `wanted`, it only warns that a column of labels is about to be ignored."""
    data, task = draft.data, draft.training.task
    if not data.datasets or data.source_lang or data.chosen_column or data.prompt_template:
        return draft
    if (data.prompt_column and data.response_column) or (not wanted and (task or data.text_column)):
        return draft
    given = data.prompt_column or data.text_column, data.response_column
    text, label = (column_name(name) if name else None for name in given)
    columns = first_columns(data, lambda names: bool(label_columns(names, text, label)), wanted)
    found = None if _OWN_SHAPES & set(columns) else label_columns(columns, text, label)
    if found and wanted:
        log.info("The text is in the column %s, and its answer in %s.", *found)
        named = under("data", prompt_column=found[0], response_column=found[1])
        if not data.prompt_column:  # --text-column has had its effect, as the prompt's column
            typed = {key: name for key, name in draft.typed.items() if key != "data.text_column"}
            draft = draft.with_typed(typed)
        return draft.without("data.text_column").replace(named, "data")
    if found and found[0] in ("text", "content") and not label and _names_a_label(found[1]):
        log.warning(
            "%s has a column %s, but only its text is learnt. To learn the labels, pass --task "
            "labels, or finetune an encoder such as sentence-transformers/all-MiniLM-L6-v2.",
            data.datasets[0],
            found[1],
        )
    return draft


def _names_a_label(column: str) -> bool:
    """Beside a third column, only a usual name is taken for the label."""
    return label_columns(["text", column, "other"]) is not None
