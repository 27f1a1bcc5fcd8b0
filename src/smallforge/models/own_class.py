"""A user's plain `nn.Module`, behind the interface of the built-in models."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.cache import Cache, advance
from ..system.errors import InputError, suggestion
from .language_model import Features, LanguageModel, Output


def import_class(name: str) -> type[nn.Module]:
    """The class that `FILE.py:Class` or `package.module:Class` names."""
    place, _, class_name = name.rpartition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"There is no file {place}. Check the path given to --model.")
    folder = str(Path(place).absolute().parent if place.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # as for a script, its neighbours can be imported
    try:
        module = (
            _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
        )
    except Exception as error:
        raise InputError(f"{place} cannot be imported: {_with_line(error)}") from error
    classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, nn.Module)
    }
    if class_name not in classes:
        raise InputError(
            f"{place} has no nn.Module {class_name}. {suggestion(class_name, classes)}"
        )
    return classes[class_name]


def _import_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"smallforge_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Compiled from the text, so that no bytecode is read from or left in a run folder.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module


def construct(name: str, arguments: dict[str, Any]) -> nn.Module:
    cls = import_class(name)
    try:
        return cls(**arguments)
    except Exception as error:
        raise InputError(
            f"{cls.__name__}({', '.join(arguments)}) failed: {_with_line(error)}\n"
            "Its constructor gets vocab_size and each --set model.KEY=VALUE."
        ) from error


def _with_line(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<")
    theirs = [frame for frame in frames if not frame.filename.startswith(libraries)]
    where = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}: {error}{where}"


class OwnModel(LanguageModel):
    """Its states are already logits. With no decoding state, it rereads the text at each token."""

    def __init__(
        self, module: nn.Module, vocab_size: int, window: int, *, translates: bool
    ) -> None:
        super().__init__()
        self.module, self.head = module, nn.Identity()
        self.vocab_size, self.window, self.translates = vocab_size, window, translates
        self.caches = not translates and "state" in inspect.signature(module.forward).parameters

    @property
    def core(self) -> nn.Module:
        return self.module

    def read(self, source: Tensor) -> Cache:
        cache = Cache()
        cache.source["ids"] = source
        return cache

    def features(
        self, ids: Tensor, cache: Cache | None = None, scored: Tensor | None = None
    ) -> Features:
        new = ids.shape[1]
        advance(cache, new)
        arguments, keywords = [ids], {}
        if cache is not None and self.caches:
            keywords["state"] = cache.foreign
        elif cache is not None:
            arguments = [cache.reread(ids)]
        if cache is not None and self.translates:
            source = cache.source["ids"]
            arguments.insert(0, source.repeat_interleave(len(ids) // len(source), dim=0))
        output, hidden = self._call(arguments, keywords)
        logits = output[0] if isinstance(output, tuple | list) else _part(output, "logits", output)
        logits = _part(output, "logits", logits)
        self._check(logits, arguments[-1])
        if cache is not None and self.caches:
            cache.foreign = _part(output, "state", output[1] if type(output) is tuple else None)
        figures = _part(output, "figures") or {}
        return Features(
            logits[:, -new:],
            aux_loss=_part(output, "aux_loss"),
            figures={k: torch.as_tensor(v, device=ids.device).detach() for k, v in figures.items()},
            hidden=_part(output, "hidden", hidden),
        )

    def _call(self, arguments: list[Tensor], keywords: dict[str, Any]) -> tuple[Any, Tensor | None]:
        """The output, and in evaluation what went into the layer that makes the logits."""
        seen: list[Tensor] = []
        hooks = [
            layer.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[:1]))
            for layer in (() if self.training else self.module.modules())
            if isinstance(layer, nn.Linear) and layer.out_features == self.vocab_size
        ]
        try:
            output = self.module(*arguments, **keywords)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            shapes = " and ".join(str(tuple(argument.shape)) for argument in arguments)
            name = type(self.module).__name__
            raise InputError(
                f"{name} failed on ids of shape {shapes}: {_with_line(error)}"
            ) from error
        finally:
            for hook in hooks:
                hook.remove()
        return output, seen[-1] if seen and seen[-1].shape[:2] == arguments[-1].shape else None

    def _check(self, logits: Any, ids: Tensor) -> None:
        shape = tuple(logits.shape) if isinstance(logits, Tensor) else ()
        if len(shape) != 3 or shape[:2] != ids.shape or shape[2] < self.vocab_size:
            raise InputError(
                f"{type(self.module).__name__} returned {shape or type(logits).__name__}, and "
                "should "
                f"return logits of shape {(*ids.shape, self.vocab_size)}: batch, time, vocabulary."
            )

    def forward(self, *ids: Tensor) -> Output:  # type: ignore[override]
        cache = self.read(ids[0]) if self.translates else None
        return Output(self.features(ids[-1], cache).states)


def _part(output: Any, name: str, default: Any = None) -> Any:
    return (
        output.get(name, default) if isinstance(output, Mapping) else getattr(output, name, default)
    )
