"""difflab's own exceptions. A bad argument raises `ValueError` or `TypeError`."""


class SimulationError(RuntimeError):
    """A run diverged. `step`, `environment` and `field` say where, when that is known."""

    def __init__(
        self, message: str, step: int | None = None, environment: int | None = None, field: str | None = None
    ) -> None:
        super().__init__(message)
        self.step, self.environment, self.field = step, environment, field


class RangeError(ValueError):
    """A value that training could have moved, such as a physical parameter, is outside its range."""


class GradientError(AssertionError):
    """`gradcheck` found a derivative that disagrees with finite differences."""
