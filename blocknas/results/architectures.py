"""The layers of the blocks' selections, for the report, `architectures.tex` and `architectures.csv`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from blocknas.protocol import BlockId
from blocknas.results.csv_tables import Row
from blocknas.results.formatting import format_shape
from blocknas.storage.records import EnsembleSpec


@dataclass(frozen=True)
class Architecture:
    """The selection of the first of `block_ids`, all of which selected the same families and layers."""

    block_ids: list[BlockId]
    selection: EnsembleSpec


def group_architectures(selections: Mapping[BlockId, EnsembleSpec]) -> list[Architecture]:
    """Omit the selections of blocknas 0.5.0 and earlier, which recorded no layers."""
    architectures: dict[str, Architecture] = {}
    for block_id, selection in selections.items():
        if selection.mac_count is not None:
            key = selection.model_dump_json(include={"members": {"__all__": {"family", "layers"}}})
            architectures.setdefault(key, Architecture([], selection)).block_ids.append(block_id)
    return list(architectures.values())


def iter_layer_rows(selections: Mapping[BlockId, EnsembleSpec]) -> Iterator[Row]:
    """Yield the header, then one row per block, member and layer."""
    yield ["block", "trial", "family", "layer", "name", "description", "output_shape", "parameters", "macs"]
    for block_id, selection in selections.items():
        for member in selection.members:
            for index, layer in enumerate(member.layers):
                cells = [layer.name, layer.description, format_shape(layer.output_shape), layer.parameters, layer.macs]
                yield [block_id, member.trial, member.family, index, *cells]
