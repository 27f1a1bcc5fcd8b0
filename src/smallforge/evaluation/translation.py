"""sacreBLEU and chrF."""

from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from smallforge.config.settings import Settings
from smallforge.data.batches import Examples
from smallforge.data.language_marks import start_length
from smallforge.data.languages import script_of
from smallforge.data.mixture import Mixture
from smallforge.data.sequences import Sequences
from smallforge.data.vocabulary import Vocabulary
from smallforge.evaluation.loss import evaluating
from smallforge.evaluation.tallies import Measured, Tally
from smallforge.inference.translation import Search, translate_ids
from smallforge.models.language_model import LanguageModel
from smallforge.system.machine import Machine

_TOKENIZERS = {
    **dict.fromkeys(("Hans", "Hant", "Hani"), "zh"),
    **dict.fromkeys(("Jpan", "Hira", "Kana", "Thai", "Laoo", "Khmr", "Mymr", "Tibt"), "char"),
}
"""For scripts without spaces between words."""


def translation_scores(
    translations: list[str], references: list[str], language: str | None
) -> dict[str, Any]:
    return measure_translations(translations, references, language, intervals=False).scores


def measure_translations(
    translations: list[str], references: list[str], language: str | None, intervals: bool = True
) -> Measured:
    measured = Measured()
    bleu = BLEU(tokenize=_TOKENIZERS.get(script_of(language or "") or ""), force=True)
    for name, metric in {"bleu": bleu, "chrf": CHRF()}.items():
        tally = _tally(metric, translations, references)
        measured.scores[name] = tally.value
        if intervals:
            measured.add({name: tally})
        measured.scores[f"{name}_signature"] = str(metric.get_signature())
    return measured


def chrf_tally(texts: list[str], references: list[str]) -> Tally:
    return _tally(CHRF(), texts, references)


def _tally(metric: Any, texts: list[str], references: list[str]) -> Tally:
    """The two halves of `corpus_score`, as sacreBLEU's own significance tests use them."""
    counts = np.array(metric._extract_corpus_statistics(texts, [references]), np.float64)
    return Tally(counts, lambda sums: metric._compute_score_from_stats(sums.tolist()).score)


def validation_scores(
    model: LanguageModel,
    val: Examples,
    vocabulary: Vocabulary,
    settings: Settings,
    machine: Machine,
) -> dict[str, float]:
    """Greedy translations of the validation pairs, for choosing the best weights."""
    assert isinstance(val, Sequences | Mixture)
    chosen = settings.evaluation
    keys = [k for batch in val.evaluation_batches(1, chosen.max_tokens, chosen.part) for k in batch]
    pairs = [val.example(key) for key in keys[machine.rank :: machine.ranks]]
    given = start_length(vocabulary.tokenizer)
    sources, starts = [p[0].tolist() for p in pairs], [p[1][:given].tolist() for p in pairs]
    search = Search(beam=1, batch_size=chosen.batch_size or Search.batch_size)
    with evaluating(model, machine), machine.autocast():
        found = translate_ids(model, vocabulary, sources, search, val.seq_len, starts)
    texts = [each.text for each in found]
    shares = machine.gather((texts, [vocabulary.output.decode(p[1]) for p in pairs]))
    translations, references = (
        [text for share in shares for text in share[side]] for side in (0, 1)
    )
    scores = translation_scores(translations, references, settings.data.target_lang)
    return {"val_bleu": scores["bleu"], "val_chrf": scores["chrf"]}
