"""Where the tables of a worker are kept: in the device's memory while there is room, and otherwise on disk."""

import math
from dataclasses import dataclass, field

import torch

from blocknas.training.device import has_free_memory
from blocknas.training.feature_cache import FeatureCache


@dataclass
class MemoryBudget:
    free_host_bytes: float = math.inf

    def try_reserve(self, device: torch.device, byte_count: int) -> bool:
        """Return whether a new table of `byte_count` bytes may be kept on `device`."""
        if device.type != "cpu":
            return has_free_memory(device, byte_count)
        if byte_count > self.free_host_bytes:
            return False
        self.free_host_bytes -= byte_count
        return True


@dataclass(frozen=True)
class TableStorage:
    """Datasets may share the budgets. Without a `cache`, computed tables are kept in memory whatever their size."""

    cache: FeatureCache | None = None
    signal_budget: MemoryBudget = field(default_factory=MemoryBudget)
    feature_budget: MemoryBudget = field(default_factory=MemoryBudget)

    def create_child(self, namespace: str) -> "TableStorage":
        """Return the storage of a derived dataset, which `namespace` must identify together with this one's."""
        cache = self.cache.create_child(namespace) if self.cache else None
        return TableStorage(cache, self.signal_budget, self.feature_budget)
