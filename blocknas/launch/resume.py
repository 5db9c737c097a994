"""Checking that a config and its data match the stored run that they resume."""

from collections.abc import Iterator
from pathlib import Path

from blocknas.errors import BlocknasError, format_list
from blocknas.storage.data_info import DataInfo
from blocknas.storage.records import RunManifest, SearchExtension


def _iter_data_changes(old: DataInfo, new: DataInfo) -> Iterator[str]:
    for field in ("classes", "merged", "channels", "stored_length", "window", "shift_step"):
        if getattr(old, field) != getattr(new, field):
            yield f"data: {field} was {getattr(old, field)}, now {getattr(new, field)}"
    subjects_by_change = {
        "new subjects": [name for name in new.subjects if name not in old.subjects],
        "missing subjects": [name for name in old.subjects if name not in new.subjects],
        # Older manifests have no `label` field. The digest detects a changed label.
        "other signals, labels or order for subjects": [
            name
            for name, subject in new.subjects.items()
            if name in old.subjects and old.subjects[name].drop_label() != subject.drop_label()
        ],
    }
    for change, names in subjects_by_change.items():
        if names:
            yield f"data: {change} {format_list(names)}"


def _iter_changes(old: RunManifest, new: RunManifest, is_extension: bool) -> Iterator[str]:
    """Describe each difference that would change the run's result."""
    old_settings = old.job.get_result_settings()
    new_settings = new.job.get_result_settings()
    for key in sorted(old_settings.keys() | new_settings.keys()):
        if is_extension and key == "search.trials":
            continue
        if old_settings.get(key) != new_settings.get(key):
            yield f"{key} was {old_settings.get(key)!r}, now {new_settings.get(key)!r}"
    yield from _iter_data_changes(old.data, new.data)
    if old.space_digest != new.space_digest:
        yield "the file of search.space has changed"
    edited_modules = [name for name, digest in old.space_modules.items() if new.space_modules.get(name) != digest]
    if edited_modules:
        yield f"the module {format_list(edited_modules)}, which search.space imports, has changed"


def make_resumed_manifest(old: RunManifest, new: RunManifest, run_directory: Path) -> RunManifest:
    """Return `old` updated from `new`. Raise BlocknasError if they differ in more than a higher trial count."""
    is_extension = new.job.trial_count > old.job.trial_count > 0
    change_list = "".join(f"\n  - {change}" for change in _iter_changes(old, new, is_extension))
    if change_list:
        raise BlocknasError(
            f"{run_directory} holds a different experiment:{change_list}\n"
            "Undo these changes, choose another --out, or start again with --fresh (`fresh=True` in Python)."
        )
    updates = {name: getattr(new, name) for name in ("format", "job", "store", "unscored_classes")}
    if is_extension:
        extension = SearchExtension(when=new.created, from_trials=old.job.trial_count, to_trials=new.job.trial_count)
        updates["extensions"] = [*old.extensions, extension]
    latest_versions = old.later_versions[-1] if old.later_versions else old.versions
    if new.versions != latest_versions:
        updates["later_versions"] = [*old.later_versions, new.versions]
    return old.model_copy(update=updates)
