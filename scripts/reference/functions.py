"""The reference of the Python interface, from its signatures and docstrings.

griffe reads the source without importing it, so this needs no torch.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
from markup import GENERATED, code, joined, link, table

from smallforge.config.layering import FLAGS
from smallforge.config.settings import FIELDS

_INTRODUCTION = f"""# Python

Everything that the [commands](commands.md) do can be done from Python. A flag becomes a keyword,
so `--max-steps 100` is `max_steps=100`. The keywords are typed, so a type checker finds a wrong
one. Editors that use Pyright, such as VS Code, complete them. So do IPython and Jupyter, and
`help(smallforge.train)` lists them. An editor that reads the source with Jedi offers only the
named arguments, because Jedi does not understand `typing.Unpack`.

```python
import smallforge

result = smallforge.train("notes.txt", max_minutes=5)
run = smallforge.load(result.run_dir)
print(run.generate("The garden"))
```

The examples below assume `import smallforge`. A `PathLike` is a string or a `pathlib.Path`.
{GENERATED}"""
_ORDER = (
    "train finetune resume prepare load predict report export checked_export push check probe "
    "compare tune doctor disk"
)
"""This is the order of the page. A public function that is not named here comes last."""
_CLASSES = (
    "api.loaded_run.Run",
    "inference.chat.Chat",
    "inference.sampling.Sampling",
    "inference.sampling.Completion",
    "jobs.result.Result",
    "config.plan.RunPlan",
    "publishing.export.target.Export",
    "documents.translator.TranslationReport",
    "runs.disk.DiskUsage",
)
_ALIASES = {"GivenSchema": "dict | PathLike | False"} | dict.fromkeys(
    ("EpochCallback", "OnRow", "OnText"), "Callable"
)
_SHARED = {"TrainOptions": "Training keywords", "ReadingOptions": "Reading keywords"}
"""These sets of keywords are long, so each is listed once, at the end."""


def page(src: Path) -> str:
    package = griffe.load("smallforge", search_paths=[src], allow_inspection=False)
    public = [
        package[name] for name in dict.fromkeys([*_ORDER.split(), *map(str, package.exports)])
    ]
    functions = [each for each in public if each.is_function]
    classes = [package[path] for path in _CLASSES]
    keywords = package["api.keywords"]
    blocks = [_INTRODUCTION]
    for kind, members in (("function", functions), ("class", classes)):
        blocks.append(table([kind, "purpose"], ([link(m.name), _summary(m)] for m in members)))
    blocks.append("## Functions")
    for function in functions:
        blocks += [f"### {function.name}", *_function(function, "smallforge", keywords)]
    for cls in classes:
        blocks += _class(cls, keywords)
    errors = ([f"`smallforge.{e.name}`", _summary(e)] for e in public if e.is_class)
    blocks += ["## Errors", table(["error", "meaning"], errors)]
    for name, heading in _SHARED.items():
        blocks += [f"## {heading}", _keyword_table(_keywords(keywords[name]))]
    return joined(blocks)


def _summary(member: Any) -> str:
    return member.docstring.value.split("\n\n")[0]


def _class(cls: Any, keywords: Any) -> Iterator[str]:
    yield f"## {cls.name}"
    yield cls.docstring.value
    members = [each for name, each in cls.members.items() if not name.startswith("_")]
    attributes = [m for m in members if m.is_attribute and "property" not in m.labels]
    rows = [[f"`{each.name}`", each.docstring.value] for each in attributes if each.docstring]
    yield table(["attribute", "meaning"], rows)
    for method in (each for each in members if each.is_function):
        yield f"### {cls.name}.{method.name}"
        yield from _function(method, cls.name, keywords)


def _function(function: Any, owner: str, keywords: Any) -> Iterator[str]:
    """A function whose docstring leaves out an argument, the result or an example is refused."""
    name = f"{owner}.{function.name}"
    sections = function.docstring.parse("google", warnings=False) if function.docstring else []
    found = {getattr(s.value, "annotation", None) or s.kind.value: s.value for s in sections}
    meanings = {each.name.lstrip("*"): each.description for each in found.get("parameters", [])}
    parameters = [each for each in function.parameters if each.name != "self"]
    missing = {"text", "returns", "example"} - found.keys()
    if wrong := missing | (meanings.keys() ^ {each.name for each in parameters}):
        raise SystemExit(f"The docstring of {name} is missing or wrong for: {sorted(wrong)}.")
    compile(found["example"].description, name, "exec")
    yield found["text"]
    yield code(found["example"].description, "python")
    if parameters:
        rows = [_parameter(each, meanings[each.name]) for each in parameters]
        yield _order(parameters)
        yield table(["argument", "type", "default", "meaning"], rows)
    yield from _further_keywords(function, keywords)
    yield "**Returns:** " + " ".join(" ".join(r.description for r in found["returns"]).split())
    for error in found.get("raises", []):
        yield f"**Raises `{error.annotation}`:** {error.description}"


def _order(parameters: list[Any]) -> str:
    """A sentence that says where the arguments begin that have to be given by name."""
    named = [each for each in parameters if each.kind is griffe.ParameterKind.keyword_only]
    return f"The arguments from `{named[0].name}` on are given by name." if named else ""


def _parameter(parameter: Any, meaning: str) -> list[str]:
    stars = {"var_positional": "*", "var_keyword": "**"}.get(parameter.kind.name, "")
    default = "" if stars else _default(parameter.default)
    kind = "" if stars == "**" else _type(parameter.annotation)
    return [f"`{stars}{parameter.name}`", kind, default, meaning]


def _default(value: Any) -> str:
    """A constant is shown by its value."""
    if isinstance(value, griffe.ExprName):
        value = value.resolved.value
    return "required" if value is None else f"`{value}`"


def _type(annotation: Any) -> str:
    name = str(annotation).removesuffix(" | None")
    return "" if name == "Any" else f"`{_ALIASES.get(name, name)}`"


def _further_keywords(function: Any, keywords: Any) -> Iterator[str]:
    """The keywords that `**options` stands for. If it is untyped, an overload types it."""
    last = [list(each.parameters)[-1] for each in (function, *(function.overloads or ()))]
    names = re.findall(r"Unpack\[(\w+)\]", " ".join(str(each.annotation) for each in last))
    if not names:
        return
    own = {k: v for k, v in _keywords(keywords[names[0]]).items() if k not in function.parameters}
    if "TrainArguments" in (base.name for base in keywords[names[0]].mro()):
        own = {k: v for k, v in own.items() if v.parent.name != "TrainArguments"}
    for name, heading in _SHARED.items():
        shared = _keywords(keywords[name]).keys()
        anchor = f"[{heading.lower()}](#{heading.lower().replace(' ', '-')})"
        if len(shared & own.keys()) > len(shared) / 2:
            absent = ", ".join(f"`{key}`" for key in shared if key not in own)
            own = {key: value for key, value in own.items() if key not in shared}
            sentence = f"It takes the {anchor}" + (f", except {absent}" if absent else "")
            yield sentence + (", and also these." if own else ".")
            break
    if own:
        yield _keyword_table(own)


def _keywords(cls: Any) -> dict[str, Any]:
    return {name: each for base in (*cls.mro(), cls) for name, each in base.members.items()}


def _keyword_table(keywords: dict[str, Any]) -> str:
    def meaning(each: Any) -> str:
        return each.docstring.value if each.docstring else FIELDS[FLAGS[each.name]].description

    rows = [[f"`{n}`", _type(each.annotation), meaning(each)] for n, each in keywords.items()]
    return table(["keyword", "type", "meaning"], rows)
