import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import LANGUAGE_MODELS, TINY, prose
from torch.testing import assert_close

import smallforge
from smallforge.data.chat_format import ChatFormat
from smallforge.data.tokenizer import Tokenizer

WITHOUT_SMALLFORGE = """
import json, sys
sys.modules["smallforge"] = None
import torch, transformers as t

found = {}
for name in sys.argv[1:]:
    kind = t.AutoModelForSeq2SeqLM if name == "translator" else t.AutoModelForCausalLM
    model = kind.from_pretrained(name, trust_remote_code=True)
    tokenizer = t.AutoTokenizer.from_pretrained(name, trust_remote_code=True)
    given = tokenizer("the old cat", return_tensors="pt")
    extra = {"decoder_input_ids": given["input_ids"]} if name == "translator" else {}
    written = model.generate(**given, max_new_tokens=30, do_sample=False)[0]
    found[name] = {
        "logits": model(**given, **extra).logits.tolist(),
        "text": tokenizer.decode(written, skip_special_tokens=True),
    }
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": "a cat"}]
        opened = tokenizer.apply_chat_template(turns, add_generation_prompt=True)
        found[name]["chat"] = opened["input_ids"]
print(json.dumps(found))
"""


def test_every_architecture_loads_without_smallforge(text, chats, trained, translator):
    runs = {"translator": translator}
    for name in LANGUAGE_MODELS:
        options = TINY | {"max_steps": 30, "set": {"model.ngram_order": 3, "model.ngram_rows": 256}}
        runs[name] = smallforge.train(text, model=name, **options).run_dir
    counting = {"model.count_order": 4, "model.count_rows": 999, "model.recall": 32}
    runs["counting"] = smallforge.train(text, **TINY, max_steps=30, set=counting).run_dir
    runs["chat"] = smallforge.finetune(trained, chats, qlora=True, max_steps=3, seq_len=64).run_dir
    for name, run in runs.items():
        smallforge.export(run, name)
    environment = os.environ | {"HF_MODULES_CACHE": str(Path("modules").absolute())}
    ran = subprocess.run(
        [sys.executable, "-c", WITHOUT_SMALLFORGE, *runs],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert ran.returncode == 0, ran.stderr
    found = json.loads(ran.stdout)
    for name, path in runs.items():
        run = smallforge.load(path)
        ids = torch.tensor(
            [run.tokenizer.encode("the old cat") + [run.tokenizer.eos_id] * (name == "translator")]
        )
        if name == "translator":
            logits, written = run.model(ids, ids).logits, run.translate(["the old cat"], beam=1)[0]
        else:
            logits, written = (
                run.model(ids).logits,
                "the old cat" + run.generate("the old cat", max_new_tokens=30, temperature=0),
            )
        assert_close(torch.tensor(found[name]["logits"]), logits, atol=1e-4, rtol=0)
        assert found[name]["text"] == written
    assert found["chat"]["chat"] == ChatFormat(run.tokenizer).prompt(
        [{"role": "user", "content": "a cat"}]
    )


@pytest.mark.parametrize("adapter", [False, True])
def test_a_library_model_exports_as_its_own_class(chats, adapter):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, GPT2Config

    tokenizer = Tokenizer.trained_on([prose()], 300)
    config = GPT2Config(vocab_size=tokenizer.vocab_size, n_embd=32, n_layer=1, n_head=2)
    AutoModelForCausalLM.from_config(config).save_pretrained("base")
    tokenizer.save(Path("base"))
    run = smallforge.finetune("base", chats, lora=True, max_steps=4, lr=0.02).run_dir
    smallforge.export(run, "out", adapter=adapter)
    model = (AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM).from_pretrained("out")
    ids = torch.arange(tokenizer.vocab_size + 3)[None, -20:]
    assert type(model).__name__ == ("PeftModelForCausalLM" if adapter else "GPT2LMHeadModel")
    assert_close(model(ids).logits, smallforge.load(run).model(ids).logits, atol=1e-4, rtol=0)
