"""Lets a pickle find a class or a function under the name of the module that held it when it was written."""

import importlib
import sys
import types
from typing import Any

# For each released module that a pickle may name, the package that it has moved to.
_MOVED = {
    "difflab.engine.backend": "difflab.engine.safe_math",
    "difflab.engine.autograd": "difflab.engine.op difflab.engine.tape",
    "difflab.engine.checking": "difflab.engine.gradcheck",
    "difflab.engine.model": "difflab.engine.clock difflab.engine.control difflab.engine.physical "
    "difflab.engine.program difflab.engine.stages difflab.engine.state difflab.engine.trajectory",
    "difflab.vision.render": "difflab.vision.particle_renderer difflab.vision.renderer "
    "difflab.vision.volume_renderer difflab.vision.water_renderer",
}


class _Forwarding(types.ModuleType):
    def __init__(self, name: str, package: str) -> None:
        super().__init__(name)
        self._target = f"{package}.{name.rpartition('.')[2]}"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect` asks every module for its file, which must import nothing
            raise AttributeError(name)
        return getattr(importlib.import_module(self._target), name)


def forward_released_modules() -> None:
    """`pickle` imports a module's packages first, and so finds these."""
    for package, names in _MOVED.items():
        for name in names.split():
            sys.modules.setdefault(name, _Forwarding(name, package))
