"""A tiny model of each family of pretrained translators, with a tokenizer of the family's class."""

import io
import json
import warnings

import torch
from helpers import in_german, prose

LINES = prose(60).replace(".", "").splitlines()
GERMAN_LINES = list(map(in_german, LINES))
_OTHER = ["translate English to German: User Assistant"]
_BART = {
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 64),
    "d_model": 32,
    "max_position_embeddings": 48,
    "scale_embedding": True,
    "init_std": 0.3,
}
_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
CODES = {
    "m2m100": ("en", "de"),
    "nllb": ("eng_Latn", "deu_Latn"),
    "mbart": ("en_XX", "de_DE"),
    "mbart50": ("en_XX", "de_DE"),
}
TYPED = {
    **dict.fromkeys(("t5", "flan", "mt5"), "translate English to German: "),
    "marian-many": ">>deu<< ",
}
"""What each family's documentation has its user put before a text."""
FAMILIES = ("marian", *TYPED, *CODES)


def _pieces(lines, kind="unigram"):
    import sentencepiece

    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=written,
        model_type=kind,
        vocab_size=60,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
        num_threads=1,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    return written.getvalue(), [
        (model.id_to_piece(i), model.get_score(i)) for i in range(3, len(model))
    ]


def _numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def _tokenizer(family, folder):
    import tokenizers
    import transformers as library

    everything, first = LINES + GERMAN_LINES + _OTHER, ["<s>", "<pad>", "</s>", "<unk>"]
    if family.startswith("marian"):
        tokens = ["</s>", "<unk>", *[">>fra<<", ">>deu<<"] * (family != "marian")]
        for side, lines in (("source", LINES), ("target", GERMAN_LINES)):
            model, scored = _pieces(lines)
            (folder / f"{side}.spm").write_bytes(model)
            tokens += [piece for piece, _ in scored]
        (folder / "vocab.json").write_text(json.dumps(_numbered([*tokens, "<pad>"])))
        files = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
        target = "de" if family == "marian" else "mul"
        return library.MarianTokenizer(*files, source_lang="en", target_lang=target)
    if family == "m2m100":
        model, scored = _pieces(everything, "bpe")
        (folder / "sentencepiece.bpe.model").write_bytes(model)
        (folder / "vocab.json").write_text(json.dumps(_numbered(first + [p for p, _ in scored])))
        files = (str(folder / name) for name in ("vocab.json", "sentencepiece.bpe.model"))
        return library.M2M100Tokenizer(*files)
    if family == "nllb":
        trained = tokenizers.SentencePieceBPETokenizer()
        trained.train_from_iterator(everything, 80, special_tokens=first, show_progress=False)
        model = json.loads(trained.to_str())["model"]
        return library.NllbTokenizer(model["vocab"], list(map(tuple, model["merges"])))
    scored = _pieces(everything)[1]
    if family.startswith("mbart"):
        kind = library.MBartTokenizer if family == "mbart" else library.MBart50Tokenizer
        codes = list(kind().lang_code_to_id)
        last = [(token, 0.0) for token in (*codes, "<mask>")]
        return kind([(token, 0.0) for token in first] + scored + last)
    vocab = [(token, 0.0) for token in first[1:]] + scored
    return library.T5Tokenizer(vocab, extra_ids=0 if family == "mt5" else 4)


def _config(family, tokenizer):
    import transformers as library

    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    ids["vocab_size"] = len(tokenizer) + (108 if family == "m2m100" else 0)
    if family.startswith("marian"):
        start = {"decoder_start_token_id": tokenizer.pad_token_id, "forced_eos_token_id": None}
        return library.MarianConfig(**_BART, **ids, **start)
    if family in ("m2m100", "nllb"):
        return library.M2M100Config(**_BART, **ids)
    if family.startswith("mbart"):
        start = {"decoder_start_token_id": 2} if family == "mbart50" else {}
        return library.MBartConfig(**_BART, **ids, **start, forced_eos_token_id=None)
    if family == "mt5":
        return library.MT5Config(**_T5, **ids)
    newer = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    return library.T5Config(
        **_T5, **ids, decoder_start_token_id=0, **newer if family == "flan" else {}
    )


def save_base(family, folder):
    from transformers import AutoModelForSeq2SeqLM

    folder.mkdir()
    with warnings.catch_warnings(action="ignore"):
        tokenizer = _tokenizer(family, folder)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(_config(family, tokenizer))
    if family in ("flan", "mt5"):  # their files hold a head of its own
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 4)
    if family.startswith("marian"):
        model.final_logits_bias.normal_()
    model.save_pretrained(folder)
    return folder


def as_documented(family, folder):
    """The model and tokenizer in `folder`, and what `generate` needs for English into German."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    languages = dict(zip(("src_lang", "tgt_lang"), CODES.get(family, ()), strict=False))
    with warnings.catch_warnings(action="ignore"):
        tokenizer = AutoTokenizer.from_pretrained(folder, **languages)
    options = {"bad_words_ids": [[tokenizer.pad_token_id]]} if "marian" in family else {}
    if family in CODES:
        token = "__de__" if family == "m2m100" else CODES[family][1]
        key = "decoder_start_token_id" if family == "mbart" else "forced_bos_token_id"
        options[key] = tokenizer.convert_tokens_to_ids(token)
    return AutoModelForSeq2SeqLM.from_pretrained(folder).eval(), tokenizer, options
