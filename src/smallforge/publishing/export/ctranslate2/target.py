"""The target for a folder that CTranslate2 loads."""

import importlib.util
from pathlib import Path
from typing import Any

import torch

from smallforge.data.translation.language_tokens import Frame
from smallforge.inference.translation import Search, translate
from smallforge.publishing.card import model_card
from smallforge.publishing.export.ctranslate2.example import (
    PROGRAMS,
    run_example,
    usage,
    write_example,
)
from smallforge.publishing.export.ctranslate2.fitness import why_unfit
from smallforge.publishing.export.samples import real_prompt
from smallforge.publishing.export.stock import frames_of_run
from smallforge.publishing.export.target import Target, Verified
from smallforge.publishing.export.verification import failure, loading_back, sample_text
from smallforge.runs.folder import RunFolder
from smallforge.runs.loading.assembly import Loaded
from smallforge.system.console import log
from smallforge.system.errors import InputError

_QUANTIZATIONS = {"f32": "float32", "f16": "float16", "int8": "int8"}
_EXACT, _ROUNDED = 0.01, 0.5
"""How far a token's log-probability may be from the run's on average, in f32 and otherwise."""


class CTranslate2Folder(Target):
    name = "ctranslate2"
    description = "CTranslate2 folder"
    dtypes = _QUANTIZATIONS
    compares = "log-probabilities"

    def refuse(self, run: RunFolder) -> None:
        is_pretrained = bool(run.read_record().transformers)
        if why := why_unfit(run.read_settings(), is_pretrained=is_pretrained):
            raise InputError(
                f"{run.path} cannot be exported to CTranslate2. {why} "
                "This run can be exported with --format transformers."
            )
        if not importlib.util.find_spec("ctranslate2"):
            raise InputError("This export needs: pip install 'smallforge[ctranslate2]'")

    def write(self, run: Loaded, path: Path) -> None:
        from smallforge.publishing.export.ctranslate2.conversion import shared_start, specification

        path.mkdir()
        specification(run, _QUANTIZATIONS[self.dtype]).save(str(path))
        write_example(run, path, has_start_token=shared_start(run) is not None)
        card = model_card(run.folder, usage=usage(run, path))
        (path / "README.md").write_text(card, encoding="utf-8")

    def verify(self, run: Loaded, path: Path) -> Verified:
        """CTranslate2 gives no logits, so this compares the log-probabilities of the tokens of
        the run's own translation. It runs the very program that users get."""
        sentence = _sentence(run)
        search, longest = Search(run.record.call.beam or Search.beam), run.settings.training.seq_len
        differences = []
        for frame, name in zip(frames_of_run(run), PROGRAMS, strict=False):
            [ours] = translate(run.model, run.vocabulary, [sentence], search, longest, frame=frame)
            with loading_back("CTranslate2", path):
                [theirs], program = run_example(path / name, [sentence])
            if _ids_of(run, program["batch"][0]) != frame.sources([sentence])[0].tolist():
                raise failure("its example reads a sentence as other tokens than the run does")
            differences.append(_differences(run, program["translator"], frame, sentence, ours))
            program["translator"].unload_model()
            if len(differences) == 1:
                log.info("It translates %r as %r%s", sentence, theirs, _beside(theirs, ours))
        found = torch.cat(differences)
        if not found.mean() <= (_EXACT if self.dtype == "f32" else _ROUNDED):
            remedy = "" if self.dtype == "f32" else ". Try --dtype f32"
            raise failure(f"its log-probabilities are up to {found.max():.3g} off{remedy}")
        return Verified("CTranslate2", float(found.max()))


def _sentence(run: Loaded) -> str:
    """A sentence of the run's data if that is at hand, cut to fit the model."""
    prompt = real_prompt(run)
    text = " ".join(
        (prompt if isinstance(prompt, str) else sample_text(run.vocabulary.tokenizer)).split()
    )
    frames, longest = frames_of_run(run), run.settings.training.seq_len
    while len(text) > 1 and max(len(frame.sources([text])[0]) for frame in frames) > longest:
        text = text[: len(text) * 3 // 4].strip()
    return text


def _ids_of(run: Loaded, tokens: list[str]) -> list[int | None]:
    """As CTranslate2 looks them up."""
    tokenizer = run.vocabulary.tokenizer
    found = map(tokenizer.backend.token_to_id, tokens)
    return [tokenizer.special_id("unk_token") if index is None else index for index in found]


def _beside(theirs: str, ours: str) -> str:
    return ", as the run does." if theirs == ours else f". The run writes {ours!r}."


def _differences(
    run: Loaded, translator: Any, frame: Frame, sentence: str, translation: str
) -> torch.Tensor:
    """For each token of `translation`, how far its two log-probabilities are apart."""
    from smallforge.publishing.export.ctranslate2.conversion import shared_start

    source_names, target = run.vocabulary.tokenizer.backend, run.vocabulary.output
    longest = run.settings.training.seq_len
    source = frame.sources([sentence])[0].tolist()
    words = target.encode_many([translation])[0].tolist()[: max(longest - len(frame.start), 0)]
    ids = torch.tensor([*frame.start, *words, target.eos_id])
    logits = run.model(torch.tensor([source]), ids[None, :-1]).logits[0, :, : target.vocab_size]
    expected = logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    forced = frame.start[shared_start(run) is not None :]
    [scored] = translator.score_batch(
        [list(map(source_names.id_to_token, source))],
        [list(map(target.backend.id_to_token, forced + words))],
        max_input_length=0,
    )
    return (torch.tensor(scored.log_probs) - expected).abs()
