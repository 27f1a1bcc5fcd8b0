"""Answers: how right they are after ten minutes, how fast in batches, and how sound a verdict is.

    python benchmarks/answers.py budget FOLDER [BASE [MINUTES [ROWS]]]
    python benchmarks/answers.py trl FOLDER [BASE [STEPS]]
    python benchmarks/answers.py rates FILE [BASE [STEPS [RATES]]]
    python benchmarks/answers.py batches FOLDER [BASE [PROMPTS]]
    python benchmarks/answers.py verdicts [TRIALS]

FOLDER has train.jsonl and test.jsonl, of `prompt` and `completion`. BASE has a chat template.
ROWS scores only that many evenly spread test rows. `trl` needs the extra `benchmarks`.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from harness import python, say, smallforge

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, BATCH, RANK, RATE = 45, 8, 16, 2e-3
SCORES = ("rows", "exact_match", "exact_match_interval", "valid_json", "chrf", "stopped")


def held_out(folder: str, count: int | None) -> list[dict]:
    lines = Path(folder, "test.jsonl").read_text(encoding="utf-8").splitlines()
    return list(map(json.loads, lines[:: len(lines) // count][:count] if count else lines))


def budget(folder: str, base: str = BASE, minutes: str = "10", rows: str = "0") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run, test = Path(scratch, "run"), Path(scratch, "test.json")
        test.write_text(json.dumps(held_out(folder, int(rows))))
        flags = ["--dataset", Path(folder, "train.jsonl"), "--lora", "--max-minutes", minutes]
        trained = smallforge("finetune", base, *flags, "--output-dir", run)
        chosen = json.loads((run / "run.json").read_text())["choices"]
        kept = {key: trained.result[key] for key in ("steps", "initial_val_loss", "val_loss")}
        say(seconds=trained.seconds, peak_mb=trained.peak_mb, **kept, chosen=chosen)
        for name, model in {"tuned": run, "base": base}.items():
            scored = smallforge("eval", model, "--dataset", test, "--answers")
            say(model=name, seconds=scored.seconds, **{key: scored.result[key] for key in SCORES})


def trl(folder: str, base: str = BASE, steps: str = "20") -> None:
    """One pass over the same rows, at the same rank, rate and batch, in bfloat16."""
    with tempfile.TemporaryDirectory() as scratch:
        lines = Path(folder, "train.jsonl").read_text(encoding="utf-8").splitlines(keepends=True)
        train, val = Path(scratch, "train.jsonl"), Path(scratch, "val.jsonl")
        train.write_text("".join(lines[: BATCH * int(steps)]), encoding="utf-8")
        val.write_text(lines[-1], encoding="utf-8")
        flags = ["--dataset", train, "--val-dataset", val, "--output-dir", Path(scratch, "run")]
        flags += ["--epochs", 1, "--batch-size", BATCH, "--lr", RATE, "--set", f"lora.rank={RANK}"]
        finished = {
            "smallforge": smallforge("finetune", base, "--lora", "--bf16", *flags),
            "trl": python(__file__, "train_with_trl", train, base),
        }
    for name, each in finished.items():
        training = each.result["train_seconds"]
        say(trainer=name, seconds=each.seconds, train_seconds=training, peak_mb=each.peak_mb)


def train_with_trl(file: str, base: str) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    roles = {"prompt": "user", "completion": "assistant"}
    rows = [
        {column: [{"role": role, "content": row[column]}] for column, role in roles.items()}
        for row in map(json.loads, Path(file).read_text(encoding="utf-8").splitlines())
    ]
    config = SFTConfig(
        Path(file).with_name("trl"),
        use_cpu=True,
        bf16=True,
        # Fused attention's backward pass is slow in bfloat16 on a CPU.
        model_init_kwargs={"attn_implementation": "eager", "dtype": "bfloat16"},
        gradient_checkpointing=False,
        train_sampling_strategy="group_by_length",
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        learning_rate=RATE,
        save_strategy="no",
        report_to=[],
    )
    lora = LoraConfig(r=RANK, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(base, config, train_dataset=Dataset.from_list(rows), peft_config=lora)
    say(train_seconds=trainer.train().metrics["train_runtime"])


def rates(file: str, base: str = BASE, steps: str = "60", tried: str = "5e-4,2e-3,5e-3") -> None:
    """The validation loss after a short run at each rate, with the rank that a budget takes."""
    import smallforge as library

    chosen = {"lora.rank": RANK, "evaluation.max_tokens": 2000}
    options = {"lora": True, "bf16": True, "seq_len": 128, "max_steps": int(steps), "set": chosen}
    for rate in map(float, tried.split(",")):
        with tempfile.TemporaryDirectory() as run:
            result = library.finetune(base, file, lr=rate, output_dir=run, **options)
        say(base=base, rate=rate, initial=result.initial_val_loss, val_loss=result.val_loss)


def batches(folder: str, base: str = BASE, count: str = "64") -> None:
    """Greedy, once each after a warm-up, on the same loaded weights."""
    import torch
    from transformers import AutoTokenizer

    import smallforge as library

    prompts = [row["prompt"] for row in held_out(folder, int(count))]
    run, tokenizer = library.load(base), AutoTokenizer.from_pretrained(base, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS}

    def with_transformers() -> list[str]:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        with torch.inference_mode():
            ids = run.model.core.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
        new = ids[:, inputs["input_ids"].shape[1] :]
        return tokenizer.batch_decode(new, skip_special_tokens=True)

    ways = {
        "batched": lambda: run.chat(prompts, **greedy),
        "transformers": with_transformers,
        "one at a time": lambda: [run.chat(prompt, **greedy) for prompt in prompts],
    }
    run.chat(prompts[:2], max_new_tokens=2)
    texts, seconds = {}, {}
    for name, way in ways.items():
        started = time.perf_counter()
        texts[name] = way()
        seconds[name] = time.perf_counter() - started
        say(
            way=name,
            seconds=seconds[name],
            times_the_batched=seconds[name] / seconds["batched"],
            same_as_batched=sum(map(str.__eq__, texts[name], texts["batched"])),
            prompts=len(prompts),
        )


def verdicts(trials: str = "1000") -> None:
    """Two simulated models that are equally good, on rows that differ in how hard they are."""
    import numpy as np
    from scipy.signal import lfilter

    from smallforge.evaluation.tallies import Tally, judge
    from smallforge.evaluation.translation import chrf_tally

    rng = np.random.default_rng(0)
    words = [f"w{n}" for n in range(50)]

    def matches(rows: int) -> list[Tally]:
        hard = rng.random(rows)
        return [Tally.mean_of(rng.random(rows) < hard) for _ in range(2)]

    def losses(rows: int, memory: float = 0.0) -> list[Tally]:
        """With `memory`, a model's luck on one stretch carries over to the next."""
        hard, tokens = 3 * rng.random(rows), rng.lognormal(4, 1, rows).round() + 1
        luck = (lfilter([1], [1, -memory], rng.lognormal(-1, 0.7, rows)) for _ in range(2))
        return [Tally(np.stack([tokens * (hard + each), tokens], axis=1)) for each in luck]

    def chrf(rows: int) -> list[Tally]:
        truths = [(rng.choice(words, rng.integers(2, 9)), rng.random()) for _ in range(rows)]

        def written() -> list[str]:
            return [" ".join(w for w in truth if rng.random() < kept) for truth, kept in truths]

        return [chrf_tally(written(), [" ".join(truth) for truth, _ in truths]) for _ in range(2)]

    cases = {
        "exact match, 30 rows": lambda: matches(30),
        "exact match, 700 rows": lambda: matches(700),
        "loss, 100 rows": lambda: losses(100),
        "loss, 2,000 stretches that resemble their neighbours": lambda: losses(2000, 0.3),
        "chrF, 30 rows": lambda: chrf(30),
    }
    for name, case in cases.items():
        false = sum(judge(*case())["verdict"] != "inconclusive" for _ in range(int(trials)))
        say(case=name, trials=int(trials), false_verdicts=false / int(trials))


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (budget, trl, train_with_trl, rates, batches, verdicts)
    }
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]](*sys.argv[2:])
