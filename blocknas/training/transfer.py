"""Moving tensors within a device, and between it and the host, with few launches and synchronisations."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to `device` without a synchronisation. CUDA stages pageable memory before it returns."""
    return tensor.to(device, non_blocking=True)


def download(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous host copies that share no memory, with one transfer per dtype."""
    copies = {}
    names_by_dtype = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.is_cpu:
            copies[name] = tensor.clone(memory_format=torch.contiguous_format)
        else:
            names_by_dtype[tensor.dtype].append(name)
    for names in names_by_dtype.values():
        packed = torch.cat([tensors[name].flatten() for name in names]).cpu()
        parts = torch.split(packed, [tensors[name].numel() for name in names])
        for name, part in zip(names, parts, strict=True):
            copies[name] = part.view(tensors[name].shape)
    return {name: copies[name] for name in tensors}


@torch.no_grad()
def copy_tensors(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its destination, with one launch per dtype."""
    pairs_by_dtype = defaultdict(list)
    for destination, source in zip(destinations, sources, strict=True):
        pairs_by_dtype[destination.dtype].append((destination, source))
    for pairs in pairs_by_dtype.values():
        torch._foreach_copy_([pair[0] for pair in pairs], [pair[1] for pair in pairs])


def clone_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    clones = [torch.empty_like(tensor) for tensor in tensors]
    copy_tensors(clones, tensors)
    return clones


class AllocateOnDevice(TorchFunctionMode):
    """Make torch's layers allocate, and so initialise, their weights on `device`.

    Unlike `with device`, it applies only to `torch.empty`, so a feature extractor's constants are computed on the host
    and are the same for every device.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is torch.empty and kwargs.get("device") is None:
            kwargs["device"] = self._device
        return function(*args, **kwargs)
