"""gettext catalogues. Each empty `msgstr` is filled and marked fuzzy, and the rest is copied."""

import re
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from smallforge.data.languages import language_of, same_language
from smallforge.documents.formats.messages import Message
from smallforge.documents.pieces import Block, Source, verbatim
from smallforge.system.errors import InputError, first_line

if TYPE_CHECKING:
    from polib import POEntry

_STRING = re.compile(r'\s*(?:msg(?:ctxt|id|id_plural|str(?:\[\d+\])?)\s*)?"(?:[^"\\]++|\\.)*"\s*')
_MOST_FORMS = 10
_OPEN_RULE = "nplurals=INTEGER; plural=EXPRESSION;"


def read_po(source: Source) -> Iterator[Block]:
    import polib

    plural_rule, is_source = _usual_plurals(source.languages.target), False
    for number, lines in _entries(source):
        try:
            catalogue = polib.pofile("".join(f"{x.rstrip()}\n" for x in lines), encoding="utf-8")
        except OSError as error:
            raise InputError(
                f"{source.name} is no PO file, in the entry at line {number}: {first_line(error)}."
            ) from None
        entry = next((each for each in catalogue if each.msgid and not each.obsolete), None)
        if catalogue.metadata:
            stated = catalogue.metadata.get("Plural-Forms", "")
            is_source = _is_in_source_language(catalogue.metadata.get("Language", ""), source)
            header = "".join(lines)
            if is_source:
                header = _as_template(header)
            elif re.search(r"nplurals\s*=\s*\d", stated):
                plural_rule = stated
            yield verbatim(_header(header, source, plural_rule))
        elif entry and is_source and (entry.msgstr or any(entry.msgstr_plural.values())):
            raise InputError(
                f"{source.name} is a catalogue for {source.languages.source}, and the entry at "
                f"line {number} has a msgstr in that language. Only msgids are translated. Start "
                "from the catalogue's template, in which every msgstr is empty."
            )
        elif entry:
            yield _block(entry, lines, number, plural_rule)
        else:
            yield verbatim("".join(lines))


def check_po(source: Source) -> int:
    return sum(len(lines) for _, lines in _entries(source))


def _entries(source: Source) -> Iterator[tuple[int, list[str]]]:
    """The number of each entry's first line, and its lines with the empty ones after it."""
    lines: list[str] = []
    start, is_whole = 1, False
    for number, line in enumerate(source.lines, 1):
        text = line.strip()
        if text and not text.startswith("#") and not _STRING.fullmatch(line):
            raise InputError(f"{source.name} is no PO file: line {number} cannot be read.")
        if is_whole and text.startswith(("#", "msgctxt", "msgid")):
            yield start, lines
            lines, start, is_whole = [], number, False
        is_whole |= text.startswith(("msgstr", "#~ msgstr"))
        lines.append(line)
    if any(line.lstrip().startswith("msg") for line in lines) and not is_whole:
        raise InputError(f"{source.name} is cut short: the entry at line {start} has no msgstr.")
    yield start, lines


def _is_in_source_language(own: str, source: Source) -> bool:
    """Some projects, such as Django, keep their template as a catalogue for English. A catalogue
    for a third language is refused."""
    target = source.languages.target or ""
    if not (language_of(own) and language_of(target)) or same_language(own, target):
        return False
    if same_language(own, source.languages.source or ""):
        return True
    raise InputError(
        f"{source.name} is a catalogue for {own}, and the model translates into {target}. "
        "Pass --target-lang, or start from the catalogue's template."
    )


def _as_template(header: str) -> str:
    for name, blank in {"Language": "", "Plural-Forms": _OPEN_RULE}.items():
        header = re.sub(rf'(?s)(?<="{name}:).*?(?=\\n")', f" {blank}", header, count=1)
    return header


def _header(text: str, source: Source, plural_rule: str) -> str:
    """Fills in what a template leaves open."""
    if language := language_of(source.languages.target or ""):
        code = language.to_tag().replace("-", "_")
        text = re.sub(r'(?<="Language:) *(?=\\n")', f" {code}", text)
    if plural_rule:
        text = text.replace(_OPEN_RULE, plural_rule)
    return re.sub(r"(?i)(?<=charset=)(?!utf-8)[\w-]+", "UTF-8", text)


def _usual_plurals(name: str | None) -> str:
    """CLDR's rule. Babel's `get_plural` would give English's to a language that it lacks."""
    from babel.messages.plurals import PLURALS

    language = language_of(name or "")
    codes = (
        [f"{language.language}_{language.territory}", str(language.language)] if language else []
    )
    return next(("nplurals={}; plural={};".format(*PLURALS[c]) for c in codes if c in PLURALS), "")


def _block(entry: "POEntry", lines: list[str], number: int, plural_rule: str) -> Block:
    """Gives a piece for each form that has no translation yet."""
    if not entry.msgid_plural:
        wanted = {} if entry.msgstr else {"msgstr": entry.msgid}
    else:
        given = {int(form): text for form, text in entry.msgstr_plural.items()}
        count, singular = _forms(plural_rule, len(given), entry)
        wanted = {
            f"msgstr[{form}]": entry.msgid if form == singular else entry.msgid_plural
            for form in (sorted(given) if any(given.values()) else range(count))
            if not given.get(form)
        }
    if not wanted:
        return verbatim("".join(lines))
    line = number + next(at for at, x in enumerate(lines) if x.lstrip().startswith("msgid"))
    messages = {key: Message(text, entry.flags, line) for key, text in wanted.items()}
    return Block([each.piece for each in messages.values()], partial(_filled, lines, messages))


def _forms(rule: str, given: int, entry: "POEntry") -> tuple[int, int | None]:
    """How many forms the language has, and which of them translates the singular."""
    import gettext

    try:
        count, formula = re.findall(r"nplurals\s*=\s*(\d+)\s*;\s*plural\s*=([^;]+)", rule)[0]
        form_of = gettext.c2py(formula.strip())
        also_more = any(form_of(n) == form_of(1) for n in range(2, 102))
    except (IndexError, ValueError, ArithmeticError):
        return given, 0
    # Russian's first form is also that of 21, so it needs the number that "One file" leaves out.
    marks = [re.findall(r"[%{]", text) for text in (entry.msgid, entry.msgid_plural)]
    use_plural = int(count) == 1 or (also_more and marks[0] != marks[1])
    return min(int(count), _MOST_FORMS), None if use_plural else form_of(1)


def _filled(lines: list[str], messages: dict[str, Message], found: list[str]) -> str:
    import polib

    raw = "".join(lines)
    newline = next(iter(re.findall(r"\r\n?|\n", raw)), "\n")
    body = raw.rstrip()
    head, *old = re.split(r"(?:(?<=[\r\n]))(?=[ \t]*msgstr)", body + newline)
    fields = {each.split('"')[0].strip(): each for each in old if re.search(r'"[^"\r\n]+"', each)}
    # polib leaves escapes such as \a and \033 as they are written, and would double them.
    odd = set(re.findall(r"\\[\\a0-7x]", head)) - {"\\\\"}
    for (key, message), text in zip(messages.items(), found, strict=True):
        strings = [polib.escape(x) for x in re.findall(r".*\n|.+", message.finished(text))]
        for escape in odd:
            strings = [each.replace(f"\\{escape}", escape) for each in strings]
        quoted = newline.join(f'"{each}"' for each in [""] * (len(strings) > 1) + strings)
        fields[key] = f"{key} {quoted}{newline}"
    if not re.search(r"(?<![^\r\n])#,[^\r\n]*\bfuzzy\b", head):
        head, had_flags = re.subn(r"(?<![^\r\n])#,", "#, fuzzy,", head, count=1)
        if not had_flags:
            head = re.sub(r"(?<![^\r\n])(?=#\||[ \t]*msg)", f"#, fuzzy{newline}", head, count=1)
    written = head + "".join(fields[key] for key in sorted(fields))
    return written.removesuffix(newline) + raw[len(body) :]
