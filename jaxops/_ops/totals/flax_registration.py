"""Registers totals with `flax.serialization`, which ignores JAX's pytree registry.

jaxops never imports Flax. If a total is made first, an import hook registers its class once Flax
is imported: Flax would otherwise restore a plain dict in its place, and report no error.
"""

import functools
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULE_NAME = "flax.serialization"


class FlaxSerializable:
    """The base of a dataclass that has `to_state_dict` and `from_state_dict`."""

    def __post_init__(self) -> None:
        total_class: type = type(self)
        _request_registration(total_class)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.__post_init__()  # unpickling does not call `__init__`


@functools.cache
def _request_registration(cls: type) -> None:
    if _MODULE_NAME in sys.modules:
        _register_class(sys.modules[_MODULE_NAME], cls)
    else:
        sys.meta_path.insert(0, _RegisteringFinder(cls))


def _register_class(serialization: ModuleType, cls: Any) -> None:
    if not serialization.is_serializable(cls):  # the user's own registration takes precedence
        serialization.register_serialization_state(
            cls, cls.to_state_dict, lambda _, state: cls.from_state_dict(state)
        )


class _RegisteringFinder(MetaPathFinder):
    """Lets the later finders locate `flax.serialization`, and wraps the loader that they return."""

    def __init__(self, total_class: type) -> None:
        self._total_class = total_class

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != _MODULE_NAME:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(fullname, path, target)
            if spec is not None and spec.loader is not None:
                spec.loader = _RegisteringLoader(spec.loader, self._total_class)
                return spec
        return None


class _RegisteringLoader(Loader):
    def __init__(self, loader: Loader, total_class: type) -> None:
        self._loader, self._total_class = loader, total_class

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        # Tracebacks and `inspect` ask the module's loader for its source.
        vars(module)["__loader__"] = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register_class(module, self._total_class)
