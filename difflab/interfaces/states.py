"""States, field by field and environment by environment."""

from difflab.program.run_parameters import RunParameters
from difflab.program.state import batch_of, fields_of, run_parameters
from difflab.simulation.ages import chosen, observed, own_fields, rows_of, with_ages
from difflab.simulation.dynamics import check_batch

__all__ = [
    "RunParameters",
    "batch_of",
    "check_batch",
    "chosen",
    "fields_of",
    "observed",
    "own_fields",
    "rows_of",
    "run_parameters",
    "with_ages",
]
