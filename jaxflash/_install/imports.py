"""Tells when a module has been imported, so that no framework is loaded only to be switched."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@dataclass(eq=False)
class Watcher:
    """An entry for `sys.meta_path`, which leaves finding and loading to the others."""

    names: Collection[str]
    on_import: Callable[[ModuleType], None]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.names:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (x for x in later if hasattr(x, "find_spec"))  # old ones have only `find_module`
        spec = next(filter(None, (x.find_spec(name, path, target) for x in finders)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self.on_import)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, on_import: Callable[[ModuleType], None]) -> None:
        self._loader, self._on_import = loader, on_import

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._on_import(module)
