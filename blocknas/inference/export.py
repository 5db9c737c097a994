"""Writing `RUN/model`."""

import logging
import shutil
import timeit
from pathlib import Path

import numpy as np
import torch

from blocknas.data.dataset import open_subjects
from blocknas.data.options import ImportOptions
from blocknas.data.store import Store
from blocknas.errors import format_list
from blocknas.inference.amplitudes import AmplitudeStatistics, summarize_amplitudes
from blocknas.inference.model_card import (
    CARD_FILENAME,
    ONNX_FILENAME,
    README_FILENAME,
    SPACE_FILENAME,
    WEIGHTS_FILENAME,
    ModelCard,
)
from blocknas.inference.onnx_export import export_onnx
from blocknas.inference.onnx_runtime import INSTALL_COMMAND, is_installed, load_onnx_predictor
from blocknas.inference.training_summary import TrainingSummary, anonymize_data, anonymize_job, summarize_training
from blocknas.inference.value_ranges import ChannelRange, compute_channel_ranges, read_window_extrema
from blocknas.models.ensemble import SubjectAdaptiveEnsemble
from blocknas.models.modules.pooling import MIN_CLASS_WINDOWS
from blocknas.results.audit.validity import STALE_MARKER_FILENAME
from blocknas.results.report.writer import render_template
from blocknas.results.run_results import RunResults
from blocknas.search.fitter import serialize_weights
from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.head_version import OUTDATED_SCORE_WARNING, has_outdated_score
from blocknas.storage.owned_files import OwnedFiles
from blocknas.storage.run_directory import RunDirectory
from blocknas.training.device import get_device_name

log = logging.getLogger(__name__)

ONNX_TOLERANCE = 1e-4
_LATENCY_REPEAT_COUNT = 31
_MODEL_FILES = (CARD_FILENAME, WEIGHTS_FILENAME, ONNX_FILENAME, SPACE_FILENAME, README_FILENAME, STALE_MARKER_FILENAME)


def _try_export_onnx(
    network: torch.nn.Module, windows: torch.Tensor, path: Path, enabled: bool
) -> tuple[float | None, str | None]:
    """Return `(maximum error, None)`, or `(None, reason)` if there is no usable ONNX file."""
    if isinstance(network, SubjectAdaptiveEnsemble):
        return None, "the model adapts to each subject's windows before it predicts"
    if not is_installed("onnx", "onnxscript", "onnxruntime"):
        return None, f"the export needs the extra onnx: {INSTALL_COMMAND}"
    if not enabled:
        return None, "the model was written by `Result.predict`, and only `blocknas deploy` exports it"
    try:
        max_error = export_onnx(network, windows, path)
    except Exception as error:  # the exporter may raise anything for a custom network
        log.warning("The ONNX export failed.", exc_info=True)
        return None, f"the network cannot be exported ({type(error).__name__})"
    if max_error <= ONNX_TOLERANCE:
        return max_error, None
    return None, f"ONNX Runtime differs from torch by {max_error:.1e}"


def _measure_latency_ms(network: torch.nn.Module, windows: torch.Tensor, onnx_file: Path) -> float:
    """Measure the median time for one window: in ONNX Runtime if `onnx_file` exists, and otherwise in torch."""
    if isinstance(network, SubjectAdaptiveEnsemble):
        network.adapt(windows)  # it cannot predict before it is adapted
    if onnx_file.exists():
        predict = load_onnx_predictor(onnx_file, thread_count=1)
    else:
        predict = torch.no_grad()(lambda array: network(torch.from_numpy(array)))
    batch = windows[:1].numpy()
    durations = timeit.repeat(lambda: predict(batch), number=1, repeat=_LATENCY_REPEAT_COUNT)
    return 1000 * float(np.median(durations))


def _list_model_warnings(run: RunDirectory, training: TrainingSummary) -> list[str]:
    messages = [OUTDATED_SCORE_WARNING] if has_outdated_score(run) else []
    counts = zip(run.data_info.class_names, training.class_window_counts, strict=True)
    rare_classes = [name for name, count in counts if count < MIN_CLASS_WINDOWS]
    if rare_classes:
        messages.append(
            f"Class {format_list(rare_classes)} has fewer than {MIN_CLASS_WINDOWS} training windows. The model stores "
            "no mean of them, but any model that recognises such a class reveals properties of its few windows."
        )
    return messages


def _summarize_data(run: RunDirectory) -> tuple[list[ChannelRange], list[AmplitudeStatistics | None], TrainingSummary]:
    subjects = list(open_subjects(Store(run.store_path), run.data_info))
    training_minima = []
    training_maxima = []
    amplitudes = []
    for subject in subjects:
        minima, maxima = read_window_extrema(subject, run.data_info.window)
        training_minima.append(minima[subject.train_mask])
        training_maxima.append(maxima[subject.train_mask])
        amplitudes.append(maxima - minima)
    return (
        compute_channel_ranges(np.concatenate(training_minima), np.concatenate(training_maxima)),
        summarize_amplitudes([high - low for low, high in zip(training_minima, training_maxima, strict=True)]),
        summarize_training(subjects, amplitudes, run.data_info, run.config),
    )


def write_model(run: RunDirectory, network: torch.nn.Module, windows: torch.Tensor, include_onnx: bool = True) -> None:
    """Write the model directory of `run`. `windows` are training windows, to verify the export and time the model."""
    selection = run.deployment_block.read_selection()
    assert selection
    summary = RunResults(run).summary
    data_info = anonymize_data(run.data_info)
    ranges, amplitudes, training = _summarize_data(run)
    card_warnings = [*summary["warnings"], *_list_model_warnings(run, training)]
    with OwnedFiles(run.path).replace_directory(run.model_directory.name, _MODEL_FILES) as directory:
        (directory / WEIGHTS_FILENAME).write_bytes(serialize_weights(network))
        if run.config.space_file:
            shutil.copyfile(run.config.space_file, directory / SPACE_FILENAME)
        onnx_file = directory / ONNX_FILENAME
        onnx_error, onnx_problem = _try_export_onnx(network, windows, onnx_file, include_onnx)
        if onnx_problem:
            onnx_file.unlink(missing_ok=True)
        card = ModelCard(
            job=anonymize_job(run.config.replace_space_file(Path(SPACE_FILENAME))),
            data=data_info,
            members=selection.members,
            parameters=selection.parameter_count,
            latency_ms=_measure_latency_ms(network, windows, onnx_file),
            hardware=get_device_name(torch.device("cpu")),
            onnx_error=onnx_error,
            onnx_problem=onnx_problem,
            score=summary["mean_score"],
            accuracy=summary["mean_accuracy"],
            **{key: summary[key] for key in ("metric", "chance", "interval", "subject_interval", "block_interval")},
            versions=[run.manifest.versions, *run.manifest.later_versions][-1],
            warnings=card_warnings,
            ranges=ranges,
            amplitudes=amplitudes,
            training=training,
            files={path.name: compute_sha256(path.read_bytes()) for path in sorted(directory.iterdir())},
        )
        (directory / CARD_FILENAME).write_text(card.model_dump_json(indent=1), "utf-8")
        options = ImportOptions.model_validate(data_info.import_options)
        readme = render_template("model_card.md", card=card, summary=summary, data=data_info, options=options)
        (directory / README_FILENAME).write_text(readme, "utf-8")
