"""The tables of a model's trees, and of its matrices' rows. `dynamics/islands.py` has the terms."""

import numpy as np

from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.topology import Tables

# Islands are worth their bookkeeping from this many dofs, if the trees' own blocks are at most this share of a matrix.
_MANY_DOFS, _SPARSE = 42, 0.4


def trees(m: Model, t: Tables) -> Tables:
    """The world is a last tree, with no dof. A `group` is a run of dofs that the mass matrix stores as one block."""
    sizes, n = np.bincount(m.dof_treeid), len(m.dof_treeid)
    by_islands = bool(n >= _MANY_DOFS and sizes @ sizes <= _SPARSE * n * n)
    groups = sizes if by_islands else np.array([n])
    group_first = np.r_[0, np.cumsum(groups)]
    first = np.repeat(group_first[:-1], groups)
    lengths = np.arange(n) + 1 - first
    return {
        "dof_tree": np.r_[m.dof_treeid, len(sizes)],
        "tree_first": np.r_[0, np.cumsum(sizes), n],
        "group_first": group_first,
        "matrix_rows": np.stack([np.cumsum(lengths) - lengths - first, first], 1),
        "jacobian_columns": np.int32(np.sort(sizes)[-2:].sum() if by_islands else n),
        "_matrix_size": int(lengths.sum()),
        "_by_islands": by_islands,
    }
