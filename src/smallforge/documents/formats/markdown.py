"""Markdown. The parser says where the prose is, and every other character is copied."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from itertools import chain, islice, pairwise
from typing import TYPE_CHECKING

from smallforge.documents.markup import PLAIN, Markup, Rule
from smallforge.documents.pieces import Block, Kind, Part, Piece, Source, text_of, verbatim

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

_LABEL = r"\[(?:[^\[\]\\]|\\.){0,999}\]"
_TARGET = r"\((?:[^()\\]|\\.|\((?:[^()]|\([^()]{0,999}\)){0,999}\)){0,9999}\)"
_RULES: list[Rule] = [
    (Kind.FIXED, r"\A\[(?:[ xX]|![A-Za-z]+)\](?![(\[])|(?m:^(?::::|!!!|\?\?\?).*$)|\{#[\w-]+\}"),
    (Kind.FIXED, r"(?m:\\$|^\[\^[^\]\s]+\]:|^\([^\s()]+\)=$)"),
    (Kind.WORD, r"\\[!-/:-@\[-`{-~]|\$\$[\s\S]{1,5000}?\$\$|\$[^\s$](?:[^$\n]{0,200}\S)?\$(?!\d)"),
    (Kind.WORD, rf"\[\^[^\]\s]+\]|!?\[{_LABEL}\]|:[a-z][a-z_]{{1,40}}:(?!\w)"),
    # Without a target of its own, a link is found by its text, which therefore cannot change.
    (Kind.WORD, rf"!?{_LABEL}(?:\[\]|(?![(\[]))"),
    (Kind.CLOSE, rf"\](?:{_TARGET}|{_LABEL})"),
    (Kind.OPEN, r"!?\[|\*+|~~|(?<![^\W_])_+|_+(?![^\W_])"),
]
_ESCAPES = {each: f"\\{each}" for each in "\\`*_[]<|~"}
_TEXT = Markup(_RULES, _ESCAPES)
_NOT_PROSE = re.compile(r"<(?:script|style|pre|textarea|svg|math|[?]|![A-Z\[-])", re.IGNORECASE)
_NEW_BLOCK = re.compile(r"\d+(?=[.)](?:\s|$))|(?=[-+](?:\s|$)|[#>]|-{2})")
_INLINE = re.compile(r"[*_`~<\[]")
_CHUNK_LINES = 1000


@cache
def _parser(*, blocks_only: bool = False) -> "MarkdownIt":
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark", {"maxNesting": 100}).enable(["table", "strikethrough"])
    parser.normalizeLink = str  # type: ignore[assignment]  # addresses are only compared
    return parser.disable(["inline", "text_join"]) if blocks_only else parser


def read_markdown(source: Source) -> Iterator[Block]:
    """Parses a stretch at a time. Its last block may go on, and is parsed again with the next."""
    lines = iter(source.lines)
    held = list(islice(lines, _CHUNK_LINES))
    done = _front_matter(held)
    yield verbatim("".join(held[:done]))
    number = 1
    while held := held[done:] + (more := list(islice(lines, max(_CHUNK_LINES, len(held) - done)))):
        number += done
        tokens = _parser(blocks_only=True).parse("".join(held))
        starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
        done = len(held) if not more else starts[-1] if starts else 0
        yield from _blocks(held[:done], tokens, number)


def _front_matter(lines: list[str]) -> int:
    """How many of the first lines are settings for a site generator, in YAML or TOML."""
    ends = {"---": ("---", "..."), "+++": ("+++",)}.get(lines[0].rstrip() if lines else "", ())
    for at, line in enumerate(lines[1:] if ends else ()):
        if line.rstrip() in ends:
            return (
                at + 2 if any(re.match(r"[\w\"-]+\s*[:=]", each) for each in lines[: at + 1]) else 0
            )
    return 0


def _blocks(lines: list[str], tokens: list["Token"], number: int) -> Iterator[Block]:
    done = 0
    for before, token in pairwise(chain([None], tokens)):
        if not (token and token.map and done <= token.map[0] < len(lines)):
            continue
        start, end = token.map
        own = lines[start:end]
        if token.type == "tr_open":
            block = Block([_piece(_row_parts(own[0]), number + start)])
        elif token.type == "html_block" and not _NOT_PROSE.search(token.content):
            block = Block([Piece(PLAIN.parts("".join(own)), number + start, {"<": "&lt;"})])
        elif token.type == "inline" and token.content.strip():
            block = _paragraph(own, token.content, number + start, bool(before and before.markup))
        else:
            continue
        yield verbatim("".join(lines[done:start]))
        yield block
        done = end
    yield verbatim("".join(lines[done:]))


def _row_parts(line: str) -> list[Part]:
    """A bar ends a cell even inside emphasis or code, so each cell is read alone."""
    quote = re.match(r"[\s>]*", line)
    assert quote
    parts = [Part(Kind.FIXED, quote[0])]
    for cell in re.split(r"((?<!\\)\|)", line[quote.end() :]):
        parts += [Part(Kind.FIXED, cell)] if cell == "|" else _TEXT.parts(cell)
    return parts


def _paragraph(lines: list[str], content: str, number: int, is_heading: bool) -> Block:
    """Finds each line of the parser's `content` in the file. What lies between two is a gap."""
    raw, texts = "".join(lines), [text for line in content.split("\n") if (text := line.strip())]
    spans, at, remaining = [], 0, iter(texts)
    text = next(remaining, "")
    for line in lines:
        if text and (start := line.rfind(text)) >= 0:
            spans.append((at + start, at + start + len(text)))
            text = next(remaining, "")
        at += len(line)
    gaps = [raw[a[1] : b[0]] for a, b in pairwise(spans)]
    kinds = [Kind.FIXED if gap.startswith("  ") else Kind.WRAP for gap in gaps]
    parts = _TEXT.parts("\n".join(texts), map(Part, kinds, gaps))

    def write(found: list[str]) -> str:
        text = found[0]
        if not is_heading and not _NEW_BLOCK.match(texts[0]) and (mark := _NEW_BLOCK.match(text)):
            text = f"{mark[0]}\\{text[mark.end() :]}"  # "1. Mai" would start a list
        return raw[: spans[0][0]] + text + raw[spans[-1][1] :]

    return Block([_piece(parts, number)], write)


def _piece(parts: list[Part], line: int) -> Piece:
    return Piece(parts, line, _ESCAPES, partial(_has_same_markup, text_of(parts)))


def _has_same_markup(source: str, translation: str) -> bool:
    if source == translation or not _INLINE.search(source + translation):
        return True
    return _markup(source) == _markup(translation)


def _markup(text: str) -> Counter[tuple[object, ...]]:
    """The emphasis, links, code and tags that a reader of the page gets."""
    tokens = _parser().parseInline(re.sub(r"[\r\n][\s>]*", " ", text))[0].children or []
    return Counter(
        (t.type, t.attrs.get("href"), t.attrs.get("src"), t.type != "image" and t.content)
        for t in tokens
        if not t.type.startswith("text")
    )
