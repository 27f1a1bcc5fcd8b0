"""Which runs CTranslate2 can hold. It is known from the settings, before training."""

from smallforge.config.settings import Settings


def why_unfit(settings: Settings, *, is_pretrained: bool) -> str | None:
    """The reason and the remedy, as sentences. None if the run can be exported."""
    if not settings.data.source_lang:
        return "That format is for translators, and this run was not trained on sentence pairs."
    if not (needs := what_ctranslate2_needs(settings, is_pretrained=is_pretrained)):
        return None
    if settings.model.name == "ensemble":
        return f"CTranslate2 cannot run an ensemble. For a model that it can, train with {needs}."
    if settings.model.name != "translator":
        return "CTranslate2 cannot run a custom model."
    return (
        f"CTranslate2 lacks {' and '.join(_lacking(settings).values())}. For a translator that it "
        f"can run, train from scratch with {needs}. That costs quality, most of all on little data."
    )


def what_ctranslate2_needs(settings: Settings, *, is_pretrained: bool) -> str | None:
    """The flags for a translator that has this export. None for a run that needs none."""
    if is_pretrained or not settings.data.source_lang:
        return None
    if settings.model.name != "translator":
        return "--model translator --set model.aligns=false"
    return " ".join(f"--set {setting}" for setting in _lacking(settings)) or None


def _lacking(settings: Settings) -> dict[str, str]:
    """The parts that CTranslate2 lacks, each under the setting that leaves it out."""
    options, lacking = settings.model.options, {}
    if options.get("aligns"):
        lacking["model.aligns=false"] = "the alignment bias and the lexicon"
    if options.get("ngram_order", 0) > 1:
        lacking["model.ngram_order=0"] = "n-gram embeddings"
    return lacking
