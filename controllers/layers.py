"""The layers of a built-in policy: their widths, and whether they are still as plain as they were built."""

import itertools
from collections.abc import Iterable
from typing import Any

from torch import nn

from difflab import arguments, torch_internals
from difflab.interfaces.policies import Method, is_intercepted

_LINEAR = nn.Linear.forward


def checked_widths(*given: int) -> list[int]:
    widths = [arguments.count("A layer's width", width) for width in given]
    arguments.count("The number of weights", sum(a * b for a, b in itertools.pairwise(widths)), most=2**28)
    return widths


def if_plain(policy: nn.Module, forward: Method, layers: Iterable[Any]) -> list[nn.Linear] | None:
    """The layers, if calling the policy would do no more than its built-in `forward` on plain ones."""
    if is_intercepted(policy, forward) or torch_internals.has_global_backward_hooks():
        return None
    found = list(layers)
    is_plain = all(
        type(one) is nn.Linear and one.bias is not None and not is_intercepted(one, _LINEAR) for one in found
    )
    return found if is_plain else None
