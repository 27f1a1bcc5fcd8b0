"""GGUF files, held to llama.cpp itself."""

import shutil
from dataclasses import replace
from pathlib import Path

import llama_programs
import pytest
import tokenizers
import torch
import torch.nn.functional as F
from helpers import TINY, prose
from tiny_families import save_family
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors

import smallforge
from smallforge import InputError, SmallforgeError
from smallforge.data.chat.format import ChatFormat
from smallforge.data.tokenization.tokenizer import Tokenizer
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.inference.sampling import Sampling
from smallforge.publishing.export.gguf import writer as gguf_file
from smallforge.publishing.export.gguf.tokenizer import splittable
from smallforge.runs.custom_code import CustomCode
from smallforge.runs.loading.assembly import open_run

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "She'd said: \"It's 12345.6, isn't it?\"  WE'LL see...\n",
    "Größe, façade, niño. Привет, мир! Ελληνικά. مرحبا بالعالم. שלום",
    "你好，世界。こんにちは 안녕하세요 สวัสดีครับ नमस्ते दुनिया தமிழ் 🙂👍🏽",  # noqa: RUF001
    "def f(x):\r\n\tif x>=10:  # ten\n        return {'a': x_1 ** 2}\n\n\n",
    "   odd\u00a0spaces\u2003here \t \n \u3000 and   there  ",
]
MIXED = "".join(TEXTS)
STORY = (
    "The harbour town woke slowly. Fishermen carried their nets down to the boats while the baker "
    "opened her shutters, and the smell of bread drifted along the street. By noon the market was "
    "full of people who had come from the hills to sell cheese and wool. In the evening a storm "
    "rose over the sea, and everyone hurried home to close the windows and light the lamps. "
)


@pytest.fixture
def _installed(monkeypatch):
    monkeypatch.setenv("PATH", llama_programs.search_path())


needs_llama_cpp = pytest.mark.usefixtures("_installed")


@pytest.fixture(scope="module")
def from_scratch(shared, chats):
    (corpus := shared / "scripts.txt").write_text(prose(300) + MIXED * 3 + prose(300, seed=1))
    options = TINY | {"model": "llama", "tokenizer": "bpe:500", "seq_len": 128, "max_steps": 30}
    options["set"] = {"model.heads": 4, "model.kv_heads": 2}
    base = smallforge.train(corpus, output_dir=shared / "llama-text", **options).run_dir
    return smallforge.finetune(base, chats, output_dir=shared / "llama-chat", max_steps=40).run_dir


@needs_llama_cpp
@torch.no_grad()
def test_a_file_is_written_and_checked_with_the_released_steps(from_scratch):
    from smallforge.publishing.export_check import check_gguf

    run, file = open_run(Path(from_scratch), torch.device("cpu"), CustomCode()), Path("model.gguf")
    config = gguf_file.write_gguf(run, file, "f32", "model")
    assert check_gguf(run, file, "f32", config).max_logit_difference < 0.05


@pytest.fixture(scope="module")
def smollm2(shared, chats):
    options = {"lora": True, "max_steps": 2, "batch_size": 1, "lr": 3e-3, "device": "cpu"}
    few = shared / "few.jsonl"
    few.write_text("".join(chats.read_text().splitlines(keepends=True)[:4]))
    return smallforge.finetune(SMOLLM2, few, output_dir=shared / "smollm2", **options).run_dir


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "scored"),
    [("from_scratch", prose(40, 2)), ("smollm2", STORY)],
    ids=["from_scratch", "smollm2"],
)
def test_llama_cpp_reads_answers_and_scores_as_the_run_does(request, cli, name, scored):
    from openai import DefaultHttpxClient, OpenAI

    path = request.getfixturevalue(name)
    run, question = smallforge.load(path), "the old cat sees"
    done = cli("export", path, "f32.gguf", json=True).json
    assert (done["loaded_with"], done["modelfile"]) == ("llama.cpp", "Modelfile")
    assert done["max_logit_difference"] < 0.01
    with llama_programs.server("f32.gguf") as address:
        for text in TEXTS:
            assert llama_programs.ask(address, "tokenize", content=text)["tokens"] == (
                run.tokenizer.encode(text)
            )
        direct = DefaultHttpxClient(trust_env=False)
        client = OpenAI(base_url=f"{address}/v1", api_key="none", http_client=direct)
        chat, turns = run.conversation(), []
        for asked in (question, "a red bird"):
            turns.append({"role": "user", "content": asked})
            reply = client.chat.completions.create(
                model="any", messages=turns, temperature=0, max_tokens=12
            )
            own = chat.ask(asked, Sampling(12, temperature=0))
            assert own.text
            assert reply.usage.prompt_tokens == len(ChatFormat(run.tokenizer).prompt(turns))
            choice = reply.choices[0]
            assert (choice.message.content, choice.finish_reason) == (own.text, own.finish_reason)
            turns.append({"role": "assistant", "content": own.text})
    ids = torch.tensor(run.tokenizer.encode(scored)[:64])
    own = F.cross_entropy(run.model(ids[None]).logits[0, :-1], ids[1:]).exp().item()
    scored = run.tokenizer.decode(ids)
    merged = open_run(Path(path), torch.device("cpu"), CustomCode()).merged()  # once for both
    for dtype, share, tolerance in (("f16", 0.55, 0.005), ("q8_0", 0.35, 0.02)):
        gguf_file.write_gguf(merged, file := Path(f"{dtype}.gguf"), dtype, name)
        assert file.stat().st_size < share * done["size_bytes"]
        assert llama_programs.perplexity(file, scored) == pytest.approx(own, rel=tolerance)
    for file in Path().glob("*.gguf"):
        file.unlink()


def byte_level(*steps, merges_first=True, start=False):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=not merges_first))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*steps]), decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([MIXED, prose(20)], trainer)
    backend.add_tokens(["<think>"])
    if start:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return Tokenizer(backend, {"bos_token": "<s>", "eos_token": "</s>"})


def split_like(digits):
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def sentencepiece():
    """As Llama 2's is converted: a merge for every way to make a token, in the tokens' order."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(
        [prose(20), TEXTS[0]], tokenizers.trainers.BpeTrainer(vocab_size=90)
    )
    learnt = sorted(learner.get_vocab(), key=learner.token_to_id)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt]
    cuts = ((token[:at], token[at:]) for token in learnt for at in range(1, len(token)))
    merges = [pair for pair in cuts if set(pair) <= set(learnt)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    backend.add_special_tokens(tokens[:3])
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return Tokenizer(backend, {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"})


SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = SHAPE | {"intermediate_size": 80, "num_key_value_heads": 2}
SCALED = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
BASES = {
    "llama2": ("llama", GATED | {"attention_bias": True}, sentencepiece),
    "llama3": (
        "llama",
        GATED | {"rope_parameters": SCALED, "tie_word_embeddings": True},
        lambda: byte_level(*split_like(r"\p{N}{1,3}"), merges_first=False, start=True),
    ),
    "qwen2": ("qwen2", GATED, lambda: byte_level(*split_like(r"\p{N}"))),
    "qwen3": ("qwen3", GATED | {"head_dim": 32}, Tokenizer.of_bytes),
    "gpt2": ("gpt2", SHAPE, lambda: byte_level(pre_tokenizers.ByteLevel(add_prefix_space=False))),
}


def tuned(chats, family, shape, tokenizer, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    padded = {"vocab_size": tokenizer.vocab_size + 9, "bos_token_id": None, "eos_token_id": None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape, **padded))
    with torch.no_grad():  # biases and gains start at values that hide mistakes
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    model.save_pretrained("base")
    tokenizer.save(Path("base"))
    return smallforge.finetune("base", chats, max_steps=2, batch_size=2, lr=0.02, **options).run_dir


@needs_llama_cpp
@pytest.mark.parametrize("base", BASES)
def test_each_family_runs_in_llama_cpp_with_its_adapters_merged(chats, base, monkeypatch):
    family, shape, make_tokenizer = BASES[base]
    path = tuned(chats, family, shape, make_tokenizer(), qlora=True)
    done = smallforge.checked_export(path, "model.gguf")
    assert done.loaded_with == "llama.cpp"
    assert done.max_logit_difference < 0.01
    tokenizer, text = smallforge.load(path).tokenizer, f"<|user|>{MIXED}<think>cat</s>"
    own = tokenizer.start_ids + tokenizer.encode(text, markers=True)
    assert llama_programs.tokenize("model.gguf", text) == own
    assert smallforge.checked_export(path, "small.gguf", dtype="q8_0").max_logit_difference < 0.5
    monkeypatch.setenv("PATH", "")
    assert smallforge.checked_export(path, "plain.gguf").max_logit_difference < 1e-4


CURRENT = {
    "gemma3": {},
    "gemma3-vision": {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        }
    },
    "phi": {
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.5,
            "short_factor": [1.0, 1.5, 2.0],
            "long_factor": [2.0, 5.0, 13.0],
        }
    },
    "smollm3": {},
    "lfm2": {},
}


@needs_llama_cpp
@pytest.mark.parametrize("family", CURRENT)
def test_current_families_run_in_llama_cpp(chats, family, monkeypatch, caplog):
    base = save_family(family, Path("base"), spread=0.2, **CURRENT[family])
    path = smallforge.finetune(base, chats, max_steps=1, batch_size=2, lora=True).run_dir
    done = smallforge.checked_export(path, "phi3.gguf")  # llama.cpp gives that name a meaning.
    assert done.loaded_with == "llama.cpp"
    assert done.max_logit_difference < 0.02
    assert "otherwise than training did" not in caplog.text
    monkeypatch.setenv("PATH", "")
    if family == "smollm3":
        with pytest.raises(InputError, match=r"needs llama\.cpp"):
            smallforge.export(path, "plain.gguf")
    else:
        assert smallforge.checked_export(path, "plain.gguf").max_logit_difference < 1e-3


def like_gemma():
    tokenizer = sentencepiece()
    tokenizer.backend.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    return tokenizer


def like_phi_4_mini():
    word = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
    ending = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    rest = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    pattern = Regex(word % ("*", "+") + ending + word % ("+", "*") + ending + rest)
    return byte_level(pre_tokenizers.Split(pattern, "removed", invert=True), split_like("")[1])


@needs_llama_cpp
@pytest.mark.parametrize(
    "make", [like_gemma, like_phi_4_mini, lambda: byte_level(*split_like(r"\p{N}{1,3}"))]
)
def test_llama_cpp_splits_text_as_the_current_families_do(from_scratch, make):
    run, tokenizer = open_run(Path(from_scratch), torch.device("cpu"), CustomCode()), make()
    gguf_file.write_gguf(replace(run, vocabulary=Vocabulary(tokenizer)), Path("x.gguf"), "f32", "x")
    text = splittable(tokenizer, MIXED)
    assert (text == MIXED) == (make is not like_phi_4_mini)
    assert llama_programs.tokenize("x.gguf", text) == tokenizer.start_ids + tokenizer.encode(text)


@needs_llama_cpp
def test_the_check_refuses_a_file_that_computes_something_else(from_scratch, monkeypatch):
    right = gguf_file._tensors

    def swapped(*arguments):
        tensors = right(*arguments)
        return tensors | {"blk.0.ffn_gate.weight": tensors["blk.0.ffn_up.weight"]}

    monkeypatch.setattr(gguf_file, "_tensors", swapped)
    with pytest.raises(SmallforgeError, match=r"failed its check.*logits are up to"):
        smallforge.export(from_scratch, "new/model.gguf")
    assert not list(Path().iterdir())


def test_without_llama_cpp_transformers_checks_the_weights(from_scratch, monkeypatch):
    monkeypatch.setenv("PATH", "")
    done = smallforge.checked_export(from_scratch, "model.gguf")
    assert done.loaded_with == "transformers"
    assert done.max_logit_difference < 1e-4


def test_the_modelfile_spells_the_template_and_spares_another_models(from_scratch, monkeypatch):
    monkeypatch.setenv("PATH", "")
    Path("Modelfile").write_text("FROM other\n")
    written = smallforge.checked_export(from_scratch, "mine.gguf").modelfile.read_text()
    assert Path("Modelfile").read_text() == "FROM other\n"
    assert written.startswith('FROM "./mine.gguf"\n')
    assert r'(eq $last "assistant") (eq .Role "user") }}{{ "</s>\n<|user|>\n" }}' in written
    assert r'{{- if eq $last "user" }}{{ "\n<|assistant|>\n" }}' in written
    assert 'PARAMETER stop "</s>"\n' in written
    with pytest.raises(InputError, match="exists already"):
        smallforge.export(from_scratch, "mine.gguf")


def test_what_llama_cpp_cannot_run_is_refused_before_any_weight_is_read(text, trained, chats):
    by_character = smallforge.train(text, model="llama", max_steps=1, **TINY).run_dir
    lowered = byte_level(pre_tokenizers.ByteLevel(add_prefix_space=False))
    lowered.backend.normalizer = normalizers.Lowercase()
    cases = {
        "a gpt model.*--model llama": shutil.copytree(trained, "copy"),
        "of characters.*--tokenizer bpe": by_character,
        "no llama.cpp name": tuned(chats, "gpt2", SHAPE, lowered),
        "hidden_act is relu": tuned(
            chats, "llama", GATED | {"hidden_act": "relu"}, Tokenizer.of_bytes()
        ),
    }
    for message, run in cases.items():
        for weights in Path(run).rglob("*.safetensors"):
            weights.unlink()
        with pytest.raises(InputError, match=message):
            smallforge.export(run, "model.gguf")
    with pytest.raises(InputError, match="f32, f16, q8_0, q6_k"):
        smallforge.export(trained, "model.gguf", dtype="bf16")
