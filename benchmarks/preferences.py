"""DPO with LoRA against TRL's DPOTrainer. Needs the extra `benchmarks`.

    python benchmarks/preferences.py loss FOLDER [BASE]
    python benchmarks/preferences.py budget FOLDER [BASE [MINUTES]]
    python benchmarks/preferences.py trl FOLDER [BASE [PAIRS [TEST_PAIRS]]]

FOLDER has train.jsonl.gz and test.jsonl.gz, of `prompt`, `chosen` and `rejected`. Both trainers get
the same tokens, rate, rank and batch, and no dropout. smallforge scores both results.
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path

from finetuning import PROMPT, TEMPLATE
from harness import python, say, smallforge

BASE, BATCH, RATE, LONGEST = "distilbert/distilgpt2", 8, 5e-4, 256


def set_up(data: str, folder: str, base: str, *counts: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from smallforge.system.accelerator import has_native_bf16

    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(Path(folder, "base"))
    AutoModelForCausalLM.from_pretrained(base).save_pretrained(Path(folder, "base"))
    for name, count in zip(("train", "test"), map(int, counts), strict=True):
        with gzip.open(Path(data, f"{name}.jsonl.gz"), "rt", encoding="utf-8") as file:
            rows = [{k: v.strip() for k, v in json.loads(line).items()} for line in file]
        fitting = [
            row
            for row in rows
            if all(
                len(tokenizer.encode(PROMPT.format(row["prompt"]) + row[side])) < LONGEST
                for side in ("chosen", "rejected")
            )
        ]
        spread = fitting[:: max(len(fitting) // count, 1)][:count]
        Path(folder, f"{name}.json").write_text(json.dumps(spread))
    Path(folder, "one.json").write_text(json.dumps(spread[:1]))
    say(precision="bf16" if has_native_bf16() else "fp32")


def trl_trainer(folder: Path, precision: str):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    rows = json.loads((folder / "train.json").read_text())
    config = DPOConfig(
        folder / "trl",
        use_cpu=True,
        bf16=precision == "bf16",
        # Fused attention's backward pass is slow in bfloat16 on a CPU.
        model_init_kwargs={"attn_implementation": "eager" if precision == "bf16" else "sdpa"},
        gradient_checkpointing=False,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        learning_rate=RATE,
        max_length=LONGEST,
        save_strategy="no",
        report_to=[],
    )
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    dataset = Dataset.from_list([row | {"prompt": PROMPT.format(row["prompt"])} for row in rows])
    return DPOTrainer(str(folder / "base"), args=config, train_dataset=dataset, peft_config=lora)


def train_with_trl(folder: str, precision: str) -> None:
    trainer = trl_trainer(Path(folder), precision)
    seconds = trainer.train().metrics["train_runtime"]
    trainer.save_model()
    say(train_seconds=seconds)


def tune(folder: Path, *flags: object):
    data = ["--dataset", folder / "train.json", "--val-dataset", folder / "one.json"]
    flags += ("--batch-size", BATCH, "--lr", RATE, "--output-dir", folder / "ours")
    return smallforge("finetune", folder / "base", "--lora", *data, *flags)


def adopt(run, adapters: dict) -> None:
    """Give our model TRL's adapters."""
    theirs = {name.replace(".default", ""): tensor for name, tensor in adapters.items()}
    for name, weight in run.model.core.named_parameters():
        if "lora_" in name:
            weight.data.copy_(theirs[f"base_model.model.{name}".replace(".default", "")])


def loss(data: str, base: str = BASE) -> None:
    """Each side tokenises the same pairs for itself, and has the same random adapters."""
    with tempfile.TemporaryDirectory() as scratch:
        import torch

        import smallforge as library

        folder = Path(scratch)
        set_up(data, scratch, base, "4", "1")
        trainer, rows = trl_trainer(folder, "fp32"), folder / "train.json"
        torch.manual_seed(0)
        for name, weight in trainer.model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(std=0.01)
        batch = trainer.data_collator(list(trainer.train_dataset))
        with torch.no_grad():
            theirs = trainer.compute_loss(trainer.model.eval(), batch).item()
        options = {"val_dataset": folder / "one.json", "lora": True, "max_steps": 1}
        result = library.finetune(
            folder / "base", rows, batch_size=1, output_dir=folder / "ours", **options
        )
        adopt(run := library.load(result.run_dir), trainer.model.state_dict())
        ours = run.evaluate(rows)["loss"]
    say(trl=theirs, smallforge=ours, difference=f"{abs(ours - theirs):.1e}")


def budget(data: str, base: str = BASE, minutes: str = "5") -> None:
    """With only the data and the minutes given. All the test pairs are scored."""
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        flags = ["--dataset", Path(data, "train.jsonl.gz"), "--max-minutes", minutes]
        trained = smallforge("finetune", base, "--lora", *flags, "--output-dir", run)
        chosen = json.loads((run / "run.json").read_text(encoding="utf-8"))["choices"]
        say(seconds=trained.seconds, steps=trained.result["steps"], chosen=chosen)
        say(**smallforge("eval", run, "--dataset", Path(data, "test.jsonl.gz")).result)


def trl(data: str, base: str = BASE, pairs: str = "96", test_pairs: str = "100") -> None:
    # The children run before torch is imported here, since they inherit this process's peak memory.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        made = python(__file__, "set_up", data, folder, base, pairs, test_pairs)
        precision = made.result["precision"]
        finished = {
            "smallforge": tune(folder, "--set", f"training.precision={precision}"),
            "trl": python(__file__, "train_with_trl", folder, precision),
        }
        for name, each in finished.items():
            seconds = {"seconds": each.seconds, "train_seconds": each.result["train_seconds"]}
            say(trainer=name, precision=precision, peak_mb=each.peak_mb, **seconds)
        from safetensors.torch import load_file

        import smallforge as library

        run = library.load(folder / "ours/final")
        for name in finished:
            if name == "trl":
                adopt(run, load_file(folder / "trl/adapter_model.safetensors"))
            say(trainer=name, **run.evaluate(folder / "test.json"))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (loss, budget, trl, set_up, train_with_trl)}
    if len(sys.argv) < 3 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]](*sys.argv[2:])
