"""States, field by field and environment by environment."""

from difflab.program.run_parameters import RunParameters
from difflab.program.state import NoOneClockError, batch_of, fields_of, flattened, run_parameters
from difflab.simulation.ages import (
    age_fields,
    by_age,
    chosen,
    in_order,
    observed,
    own_fields,
    rows_of,
    with_ages,
    without_clock,
)
from difflab.simulation.dynamics import check_batch
from difflab.simulation.tangent_space import TangentSpace

__all__ = [
    "NoOneClockError",
    "RunParameters",
    "TangentSpace",
    "age_fields",
    "batch_of",
    "by_age",
    "check_batch",
    "chosen",
    "fields_of",
    "flattened",
    "in_order",
    "observed",
    "own_fields",
    "rows_of",
    "run_parameters",
    "with_ages",
    "without_clock",
]
