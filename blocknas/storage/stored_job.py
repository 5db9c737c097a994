"""Loading a job's config from its file and overrides, or from the run that it resumes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from blocknas.config.job_file import make_config, read_config_file
from blocknas.config.settings import ExperimentConfig
from blocknas.storage.run_directory import read_manifest


def load_config(path: str | Path | None, overrides: Mapping[str, Any], fresh: bool = False) -> ExperimentConfig:
    """Read the job file at `path` and apply `overrides`.

    If `path` is None, the run in `overrides["out"]` supplies the other settings in two cases: `overrides` has no
    `data`; or the run's store is missing, so that `data` is its new path. `fresh` disables the second case.
    """
    if path is not None:
        return make_config(read_config_file(Path(path).expanduser()), overrides)
    has_data = "data" in overrides
    if not overrides.get("out") or (has_data and fresh):
        return make_config(overrides)
    output_directory = Path(overrides["out"]).expanduser()
    manifest = read_manifest(output_directory)
    if manifest is None or (has_data and (output_directory / manifest.store).exists()):
        return make_config(overrides)
    return make_config(manifest.job.model_dump(exclude_defaults=True, exclude={"data"}), overrides)
