"""The directory of an analysis, which repeats a run with other labels, another seed or fewer channels.

`RUN/KIND/plan.json` lists the variants. Each is an ordinary run in `RUN/KIND/NAME/`, and its result is
`RUN/KIND/NAME.json`.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.records import RunManifest
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.serialization import CorruptRecordError, HashedRecord, Record, read_versioned_record

ANALYSIS_FORMAT = 1
AnalysisKind = Literal["permute", "repeat", "ablate"]
ANALYSIS_KINDS: tuple[AnalysisKind, ...] = ("permute", "repeat", "ablate")


class Variant(Record):
    name: str  # also the name of its directory
    title: str
    draw: int | None = None  # the index of a label permutation
    seed: int | None = None
    without: list[str] = []  # the ablated channels


class VariantPlan(HashedRecord):
    format: int = ANALYSIS_FORMAT
    variants: list[Variant]
    trials: int
    metric: str
    observed: float  # the score of the original run
    sign: int  # -1 if a lower score is better

    def is_at_least_as_extreme(self, result: "VariantResult") -> bool:
        """A tie counts as extreme, and so does a permutation for which the metric is undefined."""
        score = result.scores[self.metric]
        return score is None or self.sign * (score - self.observed) >= -1e-9 * abs(self.observed)

    @property
    def exceedance_limit(self) -> int:
        """The number of extreme permutations at which p exceeds 0.2, regardless of the remaining ones."""
        return max(20, math.ceil(len(self.variants) / 5))


class VariantResult(HashedRecord):
    format: int = ANALYSIS_FORMAT
    trials: int
    scores: dict[str, float | None]  # by metric
    values: dict[str, float]  # the plan's metric by subject; empty for a permutation
    seconds: float


def _read_unless_corrupt[R: Record](path: Path, record_type: type[R]) -> R | None:
    """Treat a corrupt record as missing, so that repeating the command recomputes it."""
    try:
        return read_versioned_record(path, record_type, ANALYSIS_FORMAT)
    except CorruptRecordError:
        return None


def _restrict_groups(groups: list[list[str]], channels: list[str]) -> list[list[str]]:
    """Keep only `channels` in each late-fusion group, and drop the groups that become empty."""
    restricted_groups = []
    for group in groups:
        group_names = {name.casefold() for name in group}
        remaining_channels = [name for name in channels if name.casefold() in group_names]
        if remaining_channels:
            restricted_groups.append(remaining_channels)
    return restricted_groups


class AnalysisDirectory:
    def __init__(self, run: RunDirectory, kind: AnalysisKind) -> None:
        self.run = run
        self.kind = kind
        self.path = run.path / kind
        self.plan_file = self.path / "plan.json"
        self._result_cache: dict[str, VariantResult] = {}

    def read_plan(self) -> VariantPlan | None:
        """Return None if there is no plan, or if `search.trials` has been raised since it was written."""
        plan = _read_unless_corrupt(self.plan_file, VariantPlan)
        return plan if plan and plan.trials == self.run.config.trial_count else None

    def get_result_file(self, variant: Variant) -> Path:
        return self.path / f"{variant.name}.json"

    def read_result(self, variant: Variant) -> VariantResult | None:
        if variant.name not in self._result_cache:
            result = _read_unless_corrupt(self.get_result_file(variant), VariantResult)
            if result and result.trials == self.run.config.trial_count:
                self._result_cache[variant.name] = result
        return self._result_cache.get(variant.name)

    def read_counted_permutations(self, plan: VariantPlan) -> list[VariantResult]:
        """Return the results in plan order, up to the first missing one or until `plan.exceedance_limit` is reached.

        This is the sequential test of Besag and Clifford (1991). The fixed order makes the p value independent of the
        order in which workers finish.
        """
        results = []
        exceedance_count = 0
        for variant in plan.variants:
            result = self.read_result(variant)
            if result is None:
                break
            results.append(result)
            if plan.is_at_least_as_extreme(result):
                exceedance_count += 1
            if exceedance_count >= plan.exceedance_limit:
                break
        return results

    def has_stopped_early(self, plan: VariantPlan) -> bool:
        if self.kind != "permute":
            return False
        exceedance_count = sum(map(plan.is_at_least_as_extreme, self.read_counted_permutations(plan)))
        return exceedance_count >= plan.exceedance_limit

    def iter_pending_variants(self, plan: VariantPlan) -> Iterator[Variant]:
        """Read each result lazily, so that variants which other workers finish meanwhile are skipped."""
        for variant in plan.variants:
            if self.read_result(variant) is None:
                if self.has_stopped_early(plan):
                    return
                yield variant

    def create_variant_manifest(self, variant: Variant) -> RunManifest:
        run = self.run
        variant_path = self.path / variant.name
        channels = [name for name in run.data_info.channels if name not in variant.without]
        groups = _restrict_groups(run.config.model.groups or [], channels)
        overrides = {
            "out": variant_path,
            "seed": run.config.seed if variant.seed is None else variant.seed,
            "channels": channels,
            "exclude_channels": [],
            "model": run.config.model.model_copy(update={"groups": groups or None}),
        }
        store = run.manifest.store
        if not os.path.isabs(store):
            store = os.path.relpath(run.store_path, variant_path)
        return run.manifest.model_copy(
            update={
                "id": compute_sha256(f"{run.manifest.id} {variant.name}".encode())[:8],
                "job": run.config.model_copy(update=overrides),
                "data": run.data_info.model_copy(update={"channels": channels}),
                "store": store,
            }
        )
