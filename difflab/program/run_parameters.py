"""The physical parameters that a rollout had, which its trajectory and its states remember."""

import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor


class RunParameters:
    """Each value has a leading axis of 1 or the batch.

    Those that were `given` in `parameters=` hold for any simulator that reads the run. The rest are the `simulator`'s
    own, as they were then. They hold for that one alone, and are not pickled.
    """

    def __init__(
        self, values: Mapping[str, Tensor], given: Collection[str] | None = None, simulator: object = None
    ) -> None:
        self.given = {name: values[name] for name in (values if given is None else given)}
        self.values = values
        self._simulator = None if simulator is None else weakref.ref(simulator)

    def __reduce__(self) -> tuple[Any, ...]:
        return RunParameters, (self.given,)

    def are_from(self, simulator: object) -> bool:
        return self._simulator is not None and self._simulator() is simulator

    def own_values(self, simulator: object) -> dict[str, Tensor]:
        """Those that were not given, if this is the simulator that ran."""
        if not self.are_from(simulator):
            return {}
        return {name: value for name, value in self.values.items() if name not in self.given}

    def only_given(self, convert: Callable[[Tensor], Tensor] | None = None) -> "RunParameters | None":
        """For a state that is made from one of the run's, and so meets the simulator as it is then."""
        if not self.given:
            return None
        return RunParameters({name: convert(value) if convert else value for name, value in self.given.items()})
