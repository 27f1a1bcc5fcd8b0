"""Translation quality for a time budget, and what bucketing and batched search buy.

    python benchmarks/translation.py MULTI30K_FOLDER --minutes 20 --output-dir RUN --races
    python benchmarks/translation.py PAIRS_FILE --target-lang ms --minutes 10 --output-dir RUN
    python benchmarks/translation.py PAIRS_FILE --target-lang ms --minutes 10 --output-dir RUN \\
        --hold-out 3071:5068 [--base google/flan-t5-small]

A file of pairs is scored on those that its run held out. `--hold-out` also keeps a range of its
rows, counted from 0, out of the run, and scores on those beside a copy of their sources. In the
English-Malay file, TICO-19 is 0:3071, NTREX-128 is 3071:5068 and TALPCo is 5068:6440.

`--length-penalties 1 1.5 2` scores the validation pairs with each, and the test pairs with the
default and with the best of those.

Other flags are passed on to the training. A RUN that exists is measured as it is. A folder needs
the extra `benchmarks`.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import sacrebleu
import torch
import torch.nn.functional as F
from harness import say, smallforge

import smallforge as library
from smallforge.config.plan import LoopPlan
from smallforge.data.batching.batches import IGNORE, Batch
from smallforge.data.batching.sequences import Sequences
from smallforge.inference.beam import barred_tokens, length_limit
from smallforge.planning.rules.corpus import load_corpus
from smallforge.system.accelerator import Accelerator
from smallforge.tasks.translation import TranslationTask
from smallforge.training.loop import Loop


@torch.inference_mode()
def plain_beam_search(run, line: str, beam: int) -> str:
    """One sentence, and the whole model run anew for every word."""
    tokenizer, end = run.tokenizer, run.tokenizer.eos_id
    source = torch.tensor([[*tokenizer.encode(line), end]])
    live, ended = [(0.0, [tokenizer.special_id("bos_token")])], []
    limit = length_limit(source.shape[1], run.settings.training.seq_len)
    while live and len(ended) < beam:
        length, prefixes = len(live[0][1]), torch.tensor([ids for _, ids in live])
        log_p = run.model(source.expand(len(live), -1), prefixes).logits[:, -1].log_softmax(-1)
        log_p[:, barred_tokens(run.vocabulary, log_p.shape[1])] = -torch.inf
        scores, places = (log_p + torch.tensor([[s] for s, _ in live])).flatten().topk(2 * beam)
        before, live = live, []
        for rank, (score, place) in enumerate(zip(scores.tolist(), places.tolist(), strict=True)):
            parent, word = divmod(place, log_p.shape[1])
            ids = [*before[parent][1], word]
            if word == end or length == limit:
                ended += [(score / length, ids)] if rank < beam else []
            elif len(live) < beam:
                live.append((score, ids))
    return tokenizer.decode(max(ended)[1]).strip()


def whole(run, lines: list[str], length_penalty: float = 1.0) -> list[str]:
    """Each line in one piece, as `eval` and published scores have it."""
    translator = run.translator(beam=5, length_penalty=length_penalty)
    return translator.model(lines, list(range(1, len(lines) + 1)))


def race_search(run, lines: list[str]) -> None:
    started = time.perf_counter()
    ours = whole(run, lines)
    middle = time.perf_counter()
    plain = [plain_beam_search(run, line, 5) for line in lines]
    ratio = (time.perf_counter() - middle) / (middle - started)
    say(search_speedup=ratio, same=sum(map(str.__eq__, ours, plain)), lines=len(lines))


class PaddedTo128(Sequences):
    def collate(self, keys: np.ndarray) -> Batch:
        batch = super().collate(keys)
        parts = ((batch.inputs, self.pad_id), (batch.targets, IGNORE), (batch.source, self.pad_id))
        inputs, targets, source = (F.pad(x, (0, 128 - x.shape[1]), value=v) for x, v in parts)
        return Batch(inputs, targets, torch.arange(targets.numel()), source)


class PaddedLoss(torch.nn.Module):
    """As a plain script has it: logits at every position, and the padding ignored by the loss."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, *_: object) -> tuple:
        logits = self.model(batch.source, batch.inputs).logits.float().flatten(0, 1)
        loss = F.cross_entropy(
            logits, batch.targets.flatten(), reduction="sum", label_smoothing=0.1
        )
        return loss, {"loss": loss.detach()}, {}


def race_batching(run) -> None:
    settings, speeds = run.settings.replace({"training.max_steps": 10**6}), {}
    corpus = load_corpus(settings.data, run.vocabulary)
    bucketed = TranslationTask().examples(corpus, "train", settings)
    padded = PaddedTo128(corpus.train, 128, run.vocabulary.pad_id, None)
    for name, examples, steps in (("bucketed", bucketed, 60), ("padded", padded, 8)):
        plan, accelerator = LoopPlan(settings, 1, steps=steps), Accelerator.pick("cpu", "fp32")
        loop = Loop(plan, run.model, TranslationTask(), examples, run.vocabulary, accelerator)
        if name == "padded":
            loop.objective = PaddedLoss(run.model)
        loop.train_step()
        loop.state.unlogged = {}
        for _ in range(steps):
            loop.train_step()
        speeds[name] = loop.state.unlogged["rows"] / loop.state.unlogged["seconds"]
    say(**speeds, batching_speedup=speeds["bucketed"] / speeds["padded"])


def as_published(lines: list[str], language: str) -> list[str]:
    """As Multi30k's tokenised files were made: lower-cased, normalised, split by Moses's rules."""
    from sacremoses import MosesPunctNormalizer, MosesTokenizer

    normaliser, tokenizer = MosesPunctNormalizer(language), MosesTokenizer(language)
    return [
        tokenizer.tokenize(normaliser.normalize(line.lower()), return_str=True) for line in lines
    ]


def score(run, prefix: Path, language: str, length_penalty: float) -> float:
    files = (Path(f"{prefix}.{each}") for each in ("en", language))
    lines, references = (file.read_text(encoding="utf-8").splitlines() for file in files)
    found = whole(run, lines, length_penalty)
    split, wanted = (as_published(each, language) for each in (found, references))
    published = sacrebleu.corpus_bleu(split, [wanted], tokenize="none", force=True).score
    say(
        split=prefix.name,
        length_penalty=length_penalty,
        bleu=sacrebleu.corpus_bleu(found, [references]).score,
        as_published=published,
        chrf=sacrebleu.corpus_chrf(found, [references]).score,
    )
    return published


def hold_out(pairs: Path, rows: str, run: Path) -> tuple[Path, list[dict]]:
    """Writes the other rows beside the run, which reads them again when it is scored."""
    start, end = map(int, rows.split(":"))
    lines = pairs.read_text("utf-8").removesuffix("\n").split("\n")
    rest = run.with_name(f"{run.name}-train.jsonl")
    rest.parent.mkdir(parents=True, exist_ok=True)
    rest.write_text("".join(f"{line}\n" for line in lines[:start] + lines[end:]), "utf-8")
    return rest, [json.loads(line)["translation"] for line in lines[start:end]]


def score_other_source(run, rows: list[dict], language: str) -> None:
    lines, references = ([row[each] for row in rows] for each in ("en", language))
    for name, found in {"model": whole(run, lines), "copy": lines}.items():
        say(
            other_source=name,
            pairs=len(lines),
            bleu=sacrebleu.corpus_bleu(found, [references]).score,
            chrf=sacrebleu.corpus_chrf(found, [references]).score,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("--target-lang", default="de")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--output-dir", type=Path, required=True)
    parser.add_argument("--races", action="store_true")
    parser.add_argument("--model", default="translator")
    parser.add_argument("--length-penalties", type=float, nargs="+", default=[1.0])
    parser.add_argument("--base", help="A model to fine-tune, instead of training from scratch.")
    parser.add_argument("--hold-out", metavar="START:END")
    parser.add_argument("--scored", type=int, default=500, help="About how many of those to score.")
    args, passed_on = parser.parse_known_args()
    if args.hold_out:
        args.data, unseen = hold_out(args.data, args.hold_out, args.output_dir)
    if not args.output_dir.exists():
        flags = ["--dataset", args.data]
        if args.data.is_dir():
            flags = ["--dataset", args.data / "train", "--val-dataset", args.data / "val"]
        flags += ["--source-lang", "en", "--target-lang", args.target_lang]
        flags += ["--max-minutes", args.minutes, "--output-dir", args.output_dir]
        command = ["finetune", args.base] if args.base else ["train", "--model", args.model]
        trained = smallforge(*command, *flags, *passed_on)
        say(seconds=trained.seconds, **trained.result)
    if not args.data.is_dir():
        say(**smallforge("eval", args.output_dir).result)
        if args.hold_out:
            spread = unseen[:: max(len(unseen) // args.scored, 1)]
            score_other_source(library.load(args.output_dir), spread, args.target_lang)
        return
    run = library.load(args.output_dir)
    best = max(args.length_penalties, key=partial(score, run, args.data / "val", args.target_lang))
    for penalty in sorted({1.0, best}):
        score(run, args.data / "test2016", args.target_lang, penalty)
    if args.races:
        race_search(run, (args.data / "test2016.en").read_text("utf-8").splitlines()[:256])
        race_batching(run)


if __name__ == "__main__":
    main()
