"""Writes an encoder as a stock classifier of `transformers`, and loads it back."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch

from smallforge.data.rows.messages import Conversation
from smallforge.models.huggingface.encoder import CALIBRATION, Encoder
from smallforge.models.huggingface.mean_pooling import pooling_block
from smallforge.publishing.card import code_block, model_card
from smallforge.publishing.export.huggingface.field_reader import reader_snippet, write_reader
from smallforge.publishing.export.huggingface.folder import DTYPES
from smallforge.publishing.export.samples import real_prompt
from smallforge.publishing.export.target import Verified
from smallforge.publishing.export.verification import SAMPLE, failure, loading_back
from smallforge.runs.call_settings import EXPORTED_CALL
from smallforge.runs.loading.assembly import Loaded
from smallforge.runs.loading.outside import EXPORTED_LENGTH
from smallforge.runs.tensors import weights_of
from smallforge.system.errors import InputError
from smallforge.system.files import write_json

_TOLERANCES = {"f32": 1e-3}
_ROUNDED = 0.15
"""By how much a probability may differ from the run's, in float32 and in a smaller dtype."""


def write_encoder(run: Loaded, folder: Path, dtype: str, *, adapter: bool, name: str) -> None:
    """The temperature goes into the weights, so that any reader gets calibrated probabilities."""
    from transformers.utils import logging

    if adapter:
        raise InputError("An encoder is exported with its adapters merged. Leave --adapter out.")
    model, length = run.merged().model, run.settings.training.seq_len
    assert isinstance(model, Encoder)
    weights, config = weights_of(model.core), copy.deepcopy(model.module.config)
    scale, shift = weights.pop(CALIBRATION).tolist()
    if model.task_head.kind == "sequence":
        last = list(model.head_layers)[-1]
        weights |= {key: weights[key] * scale for key in (f"{last}.weight", f"{last}.bias")}
        weights |= pooling_block(weights, config)
        scale, config.num_hidden_layers = 1.0, config.num_hidden_layers + 1
    logging.disable_progress_bar()
    stored = {
        key: tensor.detach().to(DTYPES[dtype]).contiguous() for key, tensor in weights.items()
    }
    model.module.save_pretrained(folder, state_dict=stored)
    call = run.record.call.as_dict()
    config.update({CALIBRATION: [scale, shift], EXPORTED_LENGTH: length, EXPORTED_CALL: call})
    config.dtype = DTYPES[dtype]
    config.save_pretrained(folder)
    tokenizer = run.vocabulary.tokenizer
    tokenizer.save(folder)
    write_json(
        folder / "tokenizer_config.json",
        {key: value for key, value in tokenizer.config.items() if key != "kind"}
        | {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": length}
        | {"model_input_names": ["input_ids", "attention_mask"]},
    )
    if model.task_head.kind == "tokens":
        write_reader(folder)
    usage = code_block(_snippet(model, name), "python") + "\n"
    card = model_card(run.folder, (), usage, run.settings)
    (folder / "README.md").write_text(card, encoding="utf-8")
    for file in folder.glob("*.safetensors"):  # safetensors lets only the owner read them
        shutil.copymode(folder / "config.json", file)


def _snippet(model: Encoder, name: str) -> str:
    if model.task_head.kind == "tokens":
        return reader_snippet(name)
    return (
        "from transformers import pipeline\n\n"
        f'classify = pipeline("text-classification", {json.dumps(name)})\n'
        'print(classify("Your text goes here.", truncation=True))\n'
    )


def verify_encoder(run: Loaded, folder: Path, dtype: str) -> Verified:
    """Compares the export with the run on a sample text, and on the first text of its data."""
    from transformers import AutoTokenizer

    model = run.model
    assert isinstance(model, Encoder)
    prompt = real_prompt(run)
    real = prompt.messages[-1].get("content") if isinstance(prompt, Conversation) else prompt
    texts, differences = [SAMPLE, real] if real else [SAMPLE], []
    with loading_back("transformers", folder):
        tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        exported = model.task_head.auto_class.from_pretrained(folder)
    for text, ids in zip(texts, run.vocabulary.tokenizer.encode_framed(texts), strict=True):
        inputs = torch.tensor(ids[: run.settings.training.seq_len], dtype=torch.int64)[None]
        with loading_back("transformers", folder):
            # The run takes a special token that the data spells out as text.
            found = tokenizer.encode(text, verbose=False, split_special_tokens=text != SAMPLE)
            logits = exported(inputs).logits.float()
        if found != ids.tolist():
            raise failure(
                "transformers reads a sample text or a real one as other tokens than the run does"
            )
        expected = model(inputs).logits
        differences.append(float((logits - expected).abs().max()))
        furthest = (logits.softmax(-1) - expected.softmax(-1)).abs().max()
        if not furthest <= _TOLERANCES.get(dtype, _ROUNDED):
            raise failure(f"its logits are up to {differences[-1]:.3g} from the run's")
    return Verified("transformers", max(differences))
