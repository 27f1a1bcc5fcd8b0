"""Labels: accuracy after some minutes, beside TF-IDF, the `transformers` Trainer and SetFit.

    python benchmarks/labels.py FOLDER [--minutes 3] [--rows-per-label N] [--methods A,B]

FOLDER has train.csv and test.csv, each with a header, the text and the label. smallforge gets only
the data and the minutes. The Trainer trains until the minutes are up, with a learning rate that
follows the clock. SetFit first times a few steps, which is not counted, and then takes as many
steps as fit in the minutes after its imports. SetFit is not a dependency:
install it with `pip install --no-deps --target DIR setfit sentence-transformers evaluate`, and put
DIR on PYTHONPATH.
"""

import argparse
import csv
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import python, say, smallforge

STARTED = time.perf_counter()
TRIAL_STEPS = 8
TRAINER_LR, TRAINER_HEAD_LR, WARMUP_SHARE = 2e-4, 5e-3, 0.06


def read(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))[1:]


def write_sample(source: Path, target: Path, rows_per_label: int) -> None:
    rows, seen = read(source), Counter()
    random.Random(0).shuffle(rows)
    kept = [row for row in rows if seen.update([row[1]]) or seen[row[1]] <= rows_per_label]
    with target.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["text", "label"], *kept])


def steps_that_fit(train, seconds: float) -> int:
    """`train(steps)` trains a new model. Two trials tell its fixed cost from that of a step."""
    left, times = seconds - (time.perf_counter() - STARTED), []
    for steps in (1, 1, 1 + TRIAL_STEPS):
        began = time.perf_counter()
        train(steps)
        times.append(time.perf_counter() - began)
    return max(int((left - times[1]) / max(times[2] - times[1], 1e-3) * TRIAL_STEPS), 1)


def tfidf(rows, base, scratch):
    from smallforge.data.rows.labelled import Labelled
    from smallforge.evaluation.labels import tfidf_baseline

    labelled = [Labelled(*row) for row in rows]
    return lambda steps: lambda texts: tfidf_baseline(labelled, texts).answers


def trainer(rows, base, scratch):
    """A stock classifier, in batches of 32 texts of like length. Its new output layer learns faster
    than the rest. The learning rate warms up, and then falls to zero as the time runs out."""
    import torch
    import transformers as hf

    from smallforge.system.accelerator import has_native_bf16

    labels, tokenizer = sorted({label for _, label in rows}), hf.AutoTokenizer.from_pretrained(base)
    data = [dict(tokenizer(t, truncation=True), label=labels.index(label)) for t, label in rows]

    def train(deadline):
        model = hf.AutoModelForSequenceClassification.from_pretrained(
            base, id2label=dict(enumerate(labels))
        )
        body = set(model.base_model.parameters())
        groups = [
            {"params": list(model.base_model.parameters()), "lr": TRAINER_LR},
            {"params": [p for p in model.parameters() if p not in body], "lr": TRAINER_HEAD_LR},
        ]
        optimizer, began = (
            torch.optim.AdamW(groups, weight_decay=0, fused=True),
            time.perf_counter(),
        )

        def by_the_clock(step):
            used = (time.perf_counter() - began) / (deadline - began)
            return max(min(used / WARMUP_SHARE, (1 - used) / (1 - WARMUP_SHARE)), 0)

        class Deadline(hf.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_training_stop = time.perf_counter() >= deadline

        arguments = hf.TrainingArguments(
            scratch,
            max_steps=10**7,
            per_device_train_batch_size=32,
            train_sampling_strategy="group_by_length",
            use_cpu=True,
            bf16=has_native_bf16(),
            save_strategy="no",
            report_to=[],
        )
        done = hf.Trainer(
            model,
            arguments,
            train_dataset=data,
            processing_class=tokenizer,
            callbacks=[Deadline()],
            optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, by_the_clock)),
        ).train()
        classify = hf.pipeline("text-classification", model.eval(), tokenizer=tokenizer)
        return done.global_step, lambda texts: [e["label"] for e in classify(texts, batch_size=32)]

    return train


def setfit(rows, base, scratch):
    """With its defaults. It then fits its logistic regression, which counts as a fixed cost."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    data = Dataset.from_list([{"text": text, "label": label} for text, label in rows])

    def train(steps):
        model = SetFitModel.from_pretrained(base)
        arguments = TrainingArguments(
            scratch, max_steps=steps, save_strategy="no", report_to="none"
        )
        Trainer(model, arguments, train_dataset=data).train()
        return lambda texts: list(model.predict(texts))

    return train


def run_peer(options: argparse.Namespace) -> None:
    """In a process of its own. TF-IDF fits as it predicts, so its seconds include that."""
    with tempfile.TemporaryDirectory() as scratch:
        train = PEERS[options.peer](read(options.train), options.base, scratch)
        imports, is_timed = time.perf_counter() - STARTED, options.peer != "tfidf"
        steps = steps_that_fit(train, 60 * options.minutes) if options.peer == "setfit" else None
        began = time.perf_counter()
        if options.peer == "trainer":
            steps, predict = train(STARTED + 60 * options.minutes)
        else:
            predict = train(steps)
        trained, test = time.perf_counter(), read(options.folder / "test.csv")
        answers = predict([text for text, _ in test])
    seconds = imports + (trained if is_timed else time.perf_counter()) - began
    right = sum(answer == label for answer, (_, label) in zip(answers, test, strict=True))
    say(seconds=seconds, steps=steps, accuracy=right / len(test))


def run_smallforge(options: argparse.Namespace, train: Path, run: Path) -> dict:
    flags = ["--dataset", train, "--max-minutes", options.minutes, "--output-dir", run]
    trained = smallforge("finetune", options.base, *flags)
    with (options.folder / "test.csv").open(encoding="utf-8") as file:
        text, label = next(csv.reader(file))
    columns = ["--prompt-column", text, "--response-column", label]
    scores = smallforge("eval", run, "--dataset", options.folder / "test.csv", *columns).result
    return {
        "seconds": trained.seconds,
        "steps": trained.result["steps"],
        "accuracy": scores["exact_match"],
        "mean_confidence": scores["mean_confidence"],
        "own_baseline": scores["baseline"]["exact_match"],
    }


PEERS = {"tfidf": tfidf, "trainer": trainer, "setfit": setfit}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--base", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--rows-per-label", type=int)
    parser.add_argument("--methods", default="smallforge,tfidf,trainer", help="Or setfit.")
    parser.add_argument("--run", type=Path, help="Keep smallforge's run in this folder.")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        run_peer(options)
        return
    with tempfile.TemporaryDirectory() as scratch:
        train, kept = options.folder / "train.csv", options.run or Path(scratch, "run")
        if options.rows_per_label:
            sample = kept.with_name(f"{kept.name}.csv")
            write_sample(train, sample, options.rows_per_label)
            train = sample
        shared = ["--train", train, "--base", options.base, "--minutes", options.minutes]
        for method in options.methods.split(","):
            if method == "smallforge":
                say(method=method, **run_smallforge(options, train, kept))
            else:
                say(
                    method=method,
                    **python(__file__, options.folder, "--peer", method, *shared).result,
                )


if __name__ == "__main__":
    main()
