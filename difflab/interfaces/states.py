"""States, field by field and environment by environment."""

from difflab.program.state import batch_of, fields_of
from difflab.simulation.ages import chosen, observed, own_fields, rows_of, with_ages
from difflab.simulation.dynamics import check_batch

__all__ = ["batch_of", "check_batch", "chosen", "fields_of", "observed", "own_fields", "rows_of", "with_ages"]
