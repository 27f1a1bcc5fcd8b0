"""A run as a folder that `transformers` loads where smallforge is not installed."""

import re
from dataclasses import asdict
from functools import singledispatch
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from tokenizers import processors

from smallforge.data.chat_format import ChatFormat
from smallforge.data.tokenizer import Tokenizer
from smallforge.inference.beam import barred_tokens
from smallforge.models.lora import merged_weights, vocabulary_layers
from smallforge.models.specs import BuiltIn, ModelSpec, Transformers
from smallforge.publishing.card import model_card
from smallforge.runs.assembly import Loaded
from smallforge.system.errors import InputError
from smallforge.system.files import write_json

_WRAPPER = "modeling_smallforge"
_RELATIVE_IMPORT = re.compile(r"^from \.(?:\.(\w+)\.)?(\w+) import", re.MULTILINE)


def write_export(run: Loaded, folder: Path, *, adapter: bool) -> None:
    folder.mkdir()
    _write_adapter(run, folder) if adapter else _write_model(run.spec, run, folder)
    _write_tokenizer(run.vocabulary.tokenizer, folder, run.model.translates)
    if run.vocabulary.target:
        _write_tokenizer(run.vocabulary.target, folder / "target", True)
    (folder / "README.md").write_text(model_card(run.folder), encoding="utf-8")


@singledispatch
def _write_model(spec: ModelSpec, run: Loaded, folder: Path) -> None:
    raise InputError(f"Your own class needs no export: {run.folder.best} is its state_dict.")


@_write_model.register
def _write_stock(spec: Transformers, run: Loaded, folder: Path) -> None:
    module: Any = run.merged().model.core
    module.generation_config.update(**_generation(run))
    module.save_pretrained(folder)


def _generation(run: Loaded) -> dict[str, Any]:
    vocabulary, output = run.vocabulary, run.vocabulary.output
    ends = [output.eos_id]
    if "chat_template" in output.config:
        ends.append(ChatFormat(output).end_id)
    found: dict[str, Any] = {
        "eos_token_id": sorted({end for end in ends if end is not None}) or None
    }
    found["pad_token_id"] = vocabulary.pad_id if "pad_token" in output.config else output.eos_id
    if run.model.translates:
        found["decoder_start_token_id"] = output.special_id("bos_token")
        found["suppress_tokens"] = barred_tokens(vocabulary, vocabulary.size)
        found["max_length"] = run.settings.training.seq_len + 1
    return found


@_write_model.register
def _write_built_in(spec: BuiltIn, run: Loaded, folder: Path) -> None:
    model: Any = run.merged().model
    task = "Seq2SeqLM" if model.translates else "CausalLM"
    generation = _generation(run) | {"use_cache": False}
    config = {
        "model_type": "smallforge",
        "architectures": [f"SmallforgeFor{task}"],
        "auto_map": {
            "AutoConfig": f"{_WRAPPER}.SmallforgeConfig",
            f"AutoModelFor{task}": f"{_WRAPPER}.SmallforgeFor{task}",
        },
        "shape": asdict(model.config) | {"tie_embeddings": False},  # both copies are in the file
        "vocab_size": model.config.vocab_size,
        "max_position_embeddings": model.config.context,
        "is_encoder_decoder": model.translates,
        "dtype": "float32",
        **{key: value for key, value in generation.items() if key.endswith("_id")},
    }
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", generation)
    weights = {f"inner.{name}": tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    source = Path(__file__).with_name(f"{_WRAPPER}.py").read_text(encoding="utf-8")
    named = f"{run.settings.model.name} import {type(model).__name__} as"
    _write_module(_WRAPPER, "publishing", source.replace("gpt import GPT as", named), folder)


def _write_module(name: str, package: str, source: str, folder: Path) -> None:
    """The module and all that it imports, side by side as `transformers` wants them."""
    (folder / f"{name}.py").write_text(
        _RELATIVE_IMPORT.sub(r"from .\2 import", source), encoding="utf-8"
    )
    for other_package, other in _RELATIVE_IMPORT.findall(source):
        if not (folder / f"{other}.py").exists():
            file = Path(__file__).parents[1] / (other_package or package) / f"{other}.py"
            _write_module(other, other_package or package, file.read_text(encoding="utf-8"), folder)


def _write_adapter(run: Loaded, folder: Path) -> None:
    if not run.record.base_checksum:
        raise InputError("--adapter is for a LoRA run on a transformers model. Leave it out.")
    core: Any = run.model.core
    weights = {
        name.replace(".default", ""): t for name, t in core.state_dict().items() if "lora_" in name
    }
    if run.record.fresh or run.record.first_new_token != run.vocabulary.size:
        merged = merged_weights(core)
        weights |= {
            f"{name}.weight": merged[f"{name}.weight"].clone()
            for name in vocabulary_layers(core, 0)
        }
    config = core.peft_config["default"]
    config.base_model_name_or_path, config.task_type, config.inference_mode = (
        run.settings.base.path,
        "CAUSAL_LM",
        True,
    )
    config.fan_in_fan_out = any(getattr(layer, "was_transposed", False) for layer in core.modules())
    config.save_pretrained(folder)
    save_file(
        {f"base_model.model.{name}": t for name, t in weights.items()},
        folder / "adapter_model.safetensors",
        {"format": "pt"},
    )


def _write_tokenizer(tokenizer: Tokenizer, folder: Path, ends_sentences: bool) -> None:
    if ends_sentences:
        end = tokenizer.config["eos_token"]
        tokenizer.backend.post_processor = processors.TemplateProcessing(
            single=["$A", end], special_tokens=[(end, tokenizer.eos_id)]
        )
    tokenizer.save(folder)
    config = {key: value for key, value in tokenizer.config.items() if key != "kind"}
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    write_json(
        folder / "tokenizer_config.json",
        config | {"model_input_names": ["input_ids", "attention_mask"]},
    )
