"""Modules that were released under another name still import under it."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from types import ModuleType
from typing import Any

MOVED = {
    "cache": "system.disk_cache",
    "console": "system.console",
    "errors": "system.errors",
    "files": "system.files",
    "machine": "system.machine",
    "remote": "system.downloads",
    "run": "api.loaded_run",
    "shards": "system.shards",
    "sharing": "api.publishing",
    "studies": "api.experiments",
    "data.hub": "data.hub_datasets",
    "models.base": "models.language_model",
    "publishing.hub": "publishing.uploads",
    "publishing.tables": "publishing.summaries",
    "training.job": "jobs.job",
}


class OldNames:
    """A finder and loader for `sys.meta_path`. Both names give the one module."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        package, _dot, rest = name.partition(".")
        return spec_from_loader(name, self) if package == "smallforge" and rest in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = MOVED[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = import_module(f"smallforge.{new}")
