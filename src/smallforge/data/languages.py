"""Which language a flag, a column or a file means, however it is spelt."""

import re
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from langcodes import Language

_FILLERS = re.compile(
    r"(?<![^\W_])(texts?|sentences?|words?|phrases?|source|src|target|tgt|translation)(?![^\W_])",
    re.IGNORECASE,
)
"""Words that stand beside the language in a column's name, as in `english_sentence`."""


@lru_cache(1024)
def language_of(name: str) -> "Language | None":
    """The language of a code (`zh_CN`, `cmn`, `de_DE.UTF-8`) or a name (`German`, `Deutsch`)."""
    import langcodes

    name = _FILLERS.sub("", name).strip(" _-/()")
    if not 0 < len(name) <= 40:
        return None
    if langcodes.tag_is_valid(tag := re.sub(r"(\.utf-?8|@\w+)$", "", name, flags=re.IGNORECASE)):
        return langcodes.Language.get(tag).prefer_macrolanguage()
    try:
        found = langcodes.find(name.replace("_", " "))
    except LookupError:
        return None
    # The library goes by the longest start that it knows, and so takes "English is hard" too.
    start = name.replace("_", " ").rpartition(" ")[0]
    if start and language_of(start) == found.prefer_macrolanguage():
        return None
    return found.prefer_macrolanguage()


def same_language(first: str, second: str) -> bool:
    """`en` is `English` and `en_GB`, but `zh_CN` is not `zh_TW`."""
    a, b = language_of(first), language_of(second)
    if a is None or b is None:
        return first.lower() == second.lower()
    parts = ((a.script, b.script), (a.territory, b.territory))
    return a.language == b.language and all(x == y for x, y in parts if x and y)


def script_of(name: str) -> str | None:
    """The ISO 15924 code of the script that the language is usually written in."""
    language = language_of(name)
    return language.maximize().script if language else None
