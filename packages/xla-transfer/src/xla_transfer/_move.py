"""From one torch device to another."""

import torch

from xla_transfer._transfer import Route, Transfer, borrowed


def move(tensor: torch.Tensor, device: torch.device | str) -> Transfer[torch.Tensor]:
    """Put a tensor on a torch device, as differentiably as `Tensor.to`. One that is there already is returned."""
    source, device = tensor.device, torch.device(device)
    if is_on(source, device):
        return borrowed(tensor)
    reason = f"the tensor is on {source}, not {device}"
    if source.type == device.type:
        return Transfer(tensor.to(device), Route.DEVICE_COPY, reason, _size(tensor))
    # Two kinds of accelerator know how to copy to the host, but not to each other.
    return Transfer(tensor.cpu().to(device), Route.HOST, reason, _size(tensor))


def is_on(actual: torch.device, wanted: torch.device) -> bool:
    """Whether a tensor's device is the wanted one. A wanted device without an index is any of its type."""
    return actual.type == wanted.type and (actual.index is None or wanted.index in (None, actual.index))


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize  # Tensor.nbytes refuses sparse tensors.
