"""States, field by field and environment by environment."""

from difflab.program.run_parameters import RunParameters
from difflab.program.state import batch_of, fields_of, run_parameters
from difflab.simulation.ages import age_fields, chosen, observed, own_fields, rows_of, with_ages, without_clock
from difflab.simulation.dynamics import check_batch

__all__ = [
    "RunParameters",
    "age_fields",
    "batch_of",
    "check_batch",
    "chosen",
    "fields_of",
    "observed",
    "own_fields",
    "rows_of",
    "run_parameters",
    "with_ages",
    "without_clock",
]
