"""A bitonic sorting network (Batcher, 1968), for ONNX Runtime, whose own sort handles one element at a time.

Each stage is a minimum and a maximum of whole arrays, over all sequences and all signals at once. In tensor names, R is
the rank within a block of sorted values, M the blocks and N the signals.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_PADDING_VALUE = torch.finfo(torch.float32).max


class RankQuery(NamedTuple):
    """Requests the values at `ranks` of each of `intervals`, which are ranges of samples."""

    intervals: Sequence[range]
    ranks: Sequence[int]


def _get_phase(interval: range) -> int:
    return max(1, (len(interval) - 1).bit_length())


def _halve_interval(interval: range) -> tuple[range, range]:
    return interval[: len(interval) // 2], interval[len(interval) // 2 :]


class _MergePhase(nn.Module):
    """Merges pairs of sorted blocks. The input and the output have one row per value, and one column per signal."""

    ascending_rows: Tensor
    descending_rows: Tensor

    def __init__(self, ascending_rows_RM: Tensor, descending_rows_RM: Tensor) -> None:
        super().__init__()
        self.register_buffer("ascending_rows", ascending_rows_RM.contiguous(), persistent=False)
        self.register_buffer("descending_rows", descending_rows_RM.contiguous(), persistent=False)

    def get_output_rows(self) -> Tensor:
        """Return the row of each rank of each merged block, as (blocks, ranks). The ranks are in bit-reversed order."""
        stage_count = len(self.ascending_rows).bit_length()
        rows = torch.arange(2 * self.ascending_rows.numel()).view(*[2] * stage_count, -1)
        return rows.permute(*range(stage_count, -1, -1)).flatten(1)

    def forward(self, values: Tensor) -> Tensor:
        first_RMN = F.embedding(self.ascending_rows, values)
        second_RMN = F.embedding(self.descending_rows, values)
        while True:
            merged_RMN = torch.cat([torch.minimum(first_RMN, second_RMN), torch.maximum(first_RMN, second_RMN)], 1)
            if len(merged_RMN) == 1:
                return merged_RMN.squeeze(0)
            first_RMN, second_RMN = merged_RMN.chunk(2)


class SortingNetwork(nn.Module):
    """Maps signals of shape (time, signals) to the requested values, by query, interval and rank, on axis 0.

    Phase k sorts blocks of 2^k values: the intervals that are padded to that size, and the halves of the next phase's
    blocks. A block that several intervals have in common is sorted once.
    """

    requested_rows: Tensor  # in the outputs of each phase, concatenated
    output_order: Tensor

    def __init__(self, queries: Sequence[RankQuery], sample_count: int) -> None:
        super().__init__()
        requests = [(interval, query.ranks) for query in queries for interval in query.intervals]
        phase_count = max(_get_phase(interval) for interval, _ in requests)
        blocks_by_phase: dict[int, list[range]] = {phase_count + 1: []}
        for phase in range(phase_count, 0, -1):
            blocks = [half for block in blocks_by_phase[phase + 1] for half in _halve_interval(block)]
            blocks += [interval for interval, _ in requests if _get_phase(interval) == phase]
            blocks_by_phase[phase] = list(dict.fromkeys(blocks))

        # The input is one row per sample, followed by one of padding, which is the content of an empty block.
        block_indices = {range(index, index + 1): index for index in range(sample_count)} | {range(0): sample_count}
        rows_MR = torch.arange(sample_count + 1)[:, None]
        self.phases = nn.ModuleList()
        self.request_counts = []
        requested_rows = []
        output_phases = [_get_phase(interval) for interval, ranks in requests for _ in ranks]
        for phase in range(1, phase_count + 1):
            blocks = blocks_by_phase[phase]
            halves_M2 = torch.tensor([[block_indices[half] for half in _halve_interval(block)] for block in blocks])
            merge_phase = _MergePhase(rows_MR[halves_M2[:, 0]].T, rows_MR[halves_M2[:, 1]].flip(1).T)
            self.phases.append(merge_phase)
            block_indices = {block: index for index, block in enumerate(blocks)}
            rows_MR = merge_phase.get_output_rows()
            requested_rows += [
                rows_MR[block_indices[interval], ranks] for interval, ranks in requests if _get_phase(interval) == phase
            ]
            self.request_counts.append(output_phases.count(phase))
        self.register_buffer("requested_rows", torch.cat(requested_rows), persistent=False)
        output_order = torch.tensor(output_phases).argsort(stable=True).argsort()
        self.register_buffer("output_order", output_order, persistent=False)

    def forward(self, x_TN: Tensor) -> Tensor:
        values = F.pad(x_TN, (0, 0, 0, 1), value=_PADDING_VALUE)
        outputs = []
        for merge_phase, rows in zip(self.phases, self.requested_rows.split(self.request_counts), strict=True):
            values = merge_phase(values)
            if len(rows):
                outputs.append(values.index_select(0, rows))
        return torch.cat(outputs).index_select(0, self.output_order)
