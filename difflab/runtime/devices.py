"""The devices that kernels run on."""

import torch


def usable_device(device: torch.device | str) -> torch.device:
    """`device` as a `torch.device`, if kernels can run on it."""
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"Unknown device {device!r}. Use 'cpu'.") from None
    if device.type != "cpu":
        raise ValueError(f"difflab does not run on {device}: its compiler has no back end for it. Use 'cpu'.")
    return device
