"""Where each setting and each flag applies. `effects.py` names those that are given elsewhere.

A new setting or flag gets a line here, with the conditions under which it has an effect. One that
is refused where it cannot apply needs no condition.
"""

from collections.abc import Callable
from operator import not_
from typing import Any, NamedTuple

from smallforge.config.model_names import names_code


class Condition(NamedTuple):
    fact: str
    """A setting as the run will use it, or else something that was found out about the run."""
    otherwise: str
    """Follows "has no effect", to say why."""
    test: Callable[[Any], bool] = bool


Scope = tuple[Condition, ...]
ALWAYS: Scope = ()


def _each(names: str, *conditions: Condition, prefix: str = "") -> dict[str, Scope]:
    return {prefix + name: conditions for name in names.split()}


def _section(name: str, *scopes: dict[str, Scope]) -> dict[str, Scope]:
    return {f"{name}.{key}": scope for each in scopes for key, scope in each.items()}


def _switch(key: str) -> Condition:
    return Condition(key, f"while {key} is off")


def _order(key: str) -> Condition:
    return Condition(key, f"unless {key} is 2 or more", lambda order: order > 1)


_TABLES = Condition("tables", "on this data, which has no columns")
_NO_PAIRS = Condition("data.source_lang", "on sentence pairs, whose columns are languages", not_)
_READS_TEXT = Condition("reads_text", "on data that is token ids already")
_HOLDS_OUT = Condition("holds_out", "because validation has data of its own")
_OWN_ARCHITECTURE = Condition("huggingface_base", "on a base that brings its architecture", not_)
_NGRAMS = _order("model.ngram_order")
_DROPOUT = Condition("task_uses_dropout", "on preferences, which are learnt without dropout")
_BUILT_IN_OPTIMIZER = Condition(
    "optimizer.name",
    "on a custom optimiser, which takes optimizer.options",
    lambda name: not names_code(name),
)
_LORA = Condition("lora.enabled", "without --lora")

SETTINGS: dict[str, Scope] = (
    _section(
        "model",
        _each("name", _OWN_ARCHITECTURE),
        _each(
            "size",
            _OWN_ARCHITECTURE,
            Condition("sizes", "on this model, which is sized with --set model.KEY=VALUE"),
        ),
    )
    | _section(
        "data",
        _each("dataset val_dataset source_lang target_lang both_directions source_prefix"),
        _each("reader_version"),
        _each("mix", Condition("several_datasets", "on a single --dataset")),
        _each(
            "val_fraction",
            _HOLDS_OUT,
            Condition("holds_out_of_files", "on a Hub stream, for which data.val_rows decides"),
        ),
        _each(
            "val_rows",
            _HOLDS_OUT,
            Condition("holds_out_of_stream", "on files, for which data.val_fraction decides"),
        ),
        _each("split_seed stratify", _HOLDS_OUT, _READS_TEXT),
        _each("subset", Condition("streams", "on data that is not on the Hub")),
        _each("split", Condition("splits", "on data that is neither a folder nor on the Hub")),
        _each("max_bytes markers", _READS_TEXT),
        _each("encoding", Condition("text_files", "because no text file is read")),
        _each(
            "text_column",
            _TABLES,
            _NO_PAIRS,
            Condition("data.prompt_column", "beside --prompt-column", not_),
            Condition("data.prompt_template", "beside --prompt-template", not_),
        ),
        _each("prompt_column response_column chosen_column rejected_column", _TABLES, _NO_PAIRS),
        _each("ignore_fields prompt_template", _TABLES, _NO_PAIRS),
        _each("no_header", Condition("headers", "on data that is no CSV, TSV or workbook")),
        _each("sheet", Condition("workbooks", "on data that is no workbook")),
        _each("train_on chat_template", Condition("answers", "on data without conversations")),
        _each("tokenizer", Condition("synthetic", "on synthetic data", not_)),
        _each("vocabulary_factor", Condition("sizes_bpe", "unless `bpe` is learnt on text")),
        _each("target_tokenizer", Condition("data.source_lang", "except on a translator")),
        _each("token_dtype", Condition("token_files", "on data that is no token file")),
        _each("vocab_size", Condition("ids", "on text, whose tokenizer sets the vocabulary")),
    )
    | _section(
        "training",
        _each("max_steps max_tokens epochs max_minutes batch_tokens seq_len grad_accum seed"),
        _each("device precision compile activation_checkpointing carry_state label_smoothing"),
        _each("task ngram_model embedding_init sampled_tokens max_bad_steps loss"),
        _each("batch_size", Condition("training.batch_tokens", "beside --batch-tokens", not_)),
        _each("order", Condition("order_applies", "as `random`, except on windows of text")),
        _each("parallel", Condition("several_processes", "on one process, without torchrun")),
        _each("beta", Condition("task_reads_beta", "on data without chosen and rejected answers")),
        _each("patience", Condition("evaluates", "because only the last step is evaluated")),
        _each("allow_leak", Condition("built_in", "on a built-in architecture", not_)),
    )
    | _section(
        "optimizer",
        _each("name lr weight_decay clip schedule warmup_steps warmup_ratio"),
        _each("betas eps", _BUILT_IN_OPTIMIZER),
        _each("options", Condition("optimizer.name", "on a built-in optimiser", names_code)),
        _each("ngram_lr ngram_restart", _NGRAMS),
        _each(
            "momentum",
            _BUILT_IN_OPTIMIZER,
            Condition("uses_muon", "on AdamW, which has optimizer.betas"),
        ),
        _each(
            "embedding_lr_ratio",
            _BUILT_IN_OPTIMIZER,
            Condition("optimizer.name", "on AdamW, which has one learning rate", "muon".__eq__),
        ),
        _each("adapters", _BUILT_IN_OPTIMIZER, _LORA),
        _each(
            "hold_ratio final_lr_ratio",
            Condition("optimizer.schedule", "on a constant schedule", "constant".__ne__),
        ),
    )
    | _section("evaluation", _each("every each_epoch max_tokens batch_size part metric train_loss"))
    | _section(
        "output",
        _each("dir log_every save_every keep_last save_epochs push hf_repo wandb tensorboard"),
        _each("show"),
        _each("wandb_project", Condition("output.wandb", "without --wandb")),
        _each("auto_resume", Condition("output.dir", "without --output-dir")),
    )
    | _section(
        "base",
        _each("path"),
        _each("partial reset_embeddings", Condition("base.path", "without a base")),
    )
    | _section(
        "lora",
        _each("enabled quantize"),
        _each("rank alpha targets trained_tokens", _LORA),
        _each("dropout", _LORA, _DROPOUT),
    )
)

ARCHITECTURE_OPTIONS: dict[str, Scope] = _section(
    "model",
    _each("context width layers heads kv_heads feed_forward tie_embeddings ngram_order"),
    _each("count_order recall qk_norm rope_base learned_positions rpw gpp vcr mesh temporal_decay"),
    _each("attention_gate embedding_skips read_length"),
    _each("two_streams stream_width early_exit memory_anchors"),
    _each("shared_vocabulary decoder_layers aligns word_dropout members"),
    _each("dropout", _DROPOUT),
    _each("ngram_rows", _NGRAMS),
    _each("ngram_dropout", _NGRAMS, _DROPOUT),
    _each("count_rows", _order("model.count_order")),
    _each("recall_order neural_cache", Condition("model.recall", "while model.recall is 0")),
    _each("code_width", _switch("model.gpp")),
    _each("neighbours local", _switch("model.mesh")),
    _each("exit_threshold gate_weight", _switch("model.early_exit")),
    _each("anchors anchor_momentum", _switch("model.memory_anchors")),
    _each("length_ratio", _switch("model.aligns")),
)
"""Of the built-in architectures. Any other model takes an option or refuses it."""


def _flags(names: str, *conditions: Condition) -> dict[str, Scope]:
    return _each(names, *conditions, prefix="--")


_LAYERS = _flags("recipe config set bf16 fp16")
_TRAINING = (
    _LAYERS | _flags("preview") | _flags("dry-run", Condition("--preview", "with --preview", not_))
)
_PROBE = _flags("trials plot")
_GENERATING = (
    _flags("prompt input device max-new-tokens temperature schema")
    | _flags("prompt-template no-header sheet", Condition("--input", "without --input"))
    | _flags("prompt-column encoding batch-size", Condition("--input", "without --input"))
    | _flags("top-k top-p seed", Condition("draws", "at --temperature 0, which is greedy"))
)
EVERY_COMMAND = _flags("json trust-code")
COMMANDS: dict[str, dict[str, Scope]] = {
    "train": _TRAINING,
    "finetune": _TRAINING,
    "resume": _flags("max-minutes set"),
    "eval": _flags("answers answer-pattern against output device schema set")
    | _flags("beam", Condition("translates", "on a model that is no translator"))
    | _flags(
        "max-new-tokens",
        Condition("translates", "on a translator, whose limit follows each source", not_),
    ),
    "predict": _flags("input output batch-size device encoding")
    | _flags("prompt-column prompt-template no-header sheet")
    | _flags(
        "system schema max-new-tokens",
        Condition("writes_answers", "on an encoder or a translator"),
    ),
    "generate": _GENERATING | _flags("set"),
    "chat": _GENERATING | _flags("system"),
    "translate": _flags("input output beam batch-size encoding device")
    | _flags("length-penalty", Condition("--beam", "at --beam 1", lambda beam: beam != 1)),
    "check": _flags("set"),
    "compare": _LAYERS | _flags("seeds lr-trials sizes match tokens-per-parameter csv plot"),
    "tune": _LAYERS | _flags("trials space storage study-name"),
    "report": _flags("output"),
    "export": _flags("format dtype adapter"),
    "push": _flags("hf-repo"),
    "disk": _flags("drop"),
    "prepare": _flags("output-dir config set"),
    "models": _flags("vocab-size"),
    "doctor": _flags("bf16 fp16"),
    "needle": _PROBE | _flags("form set"),
    "length": _PROBE | _flags("set"),
    "copying": _PROBE | _flags("match max-new-tokens temperature"),
    "recall": _flags("pairs plot set"),
}
"""The flags of each command that are not the spelling of a setting."""

_TEXT = ("data.", "training.seq_len")
_PROBED = (*_TEXT, "model.", "training.seed", "training.device")
READS: dict[str, tuple[str, ...]] = {
    "prepare": ("data.",),
    "eval": (*_TEXT, "training.batch_size"),
    "check": ("model.", "data.vocab_size", "data.source_lang", "data.target_lang", _TEXT[1]),
    "a checkpoint": ("model.", "data.tokenizer", "training.seq_len", "training.allow_leak"),
    "probe": _PROBED,
    "probe recall": ("model.", "training.", "optimizer.", "data.vocab_size"),
    "doctor": ("training.device", "training.precision", "training.compile"),
    "compare": (
        *("model.", "data.", "training.", "task.", "optimizer.", "evaluation.", "base.", "lora."),
        *(f"output.{key}" for key in ("dir", "log_every", "save_", "keep_last")),
    ),
}
"""How the settings begin that a command reads, if it does not read them all."""
