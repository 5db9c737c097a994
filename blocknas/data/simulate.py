"""Simulated data in BioVid's shape. Subjects differ in their baselines and in the strength of their pain response."""

import numpy as np

from blocknas.config.host_resources import check_available_memory, format_byte_size
from blocknas.data.source import Array, DataSource, SubjectData
from blocknas.data.validation.validator import MAX_SUBJECTS
from blocknas.errors import BlocknasError

CHANNELS = ["gsr", "ecg", "emg"]
RATE_HZ = 256
MAX_BYTES = 20e9


def _simulate_subject(
    subject_id: str, rng: np.random.Generator, window_count: int, window_length: int, class_count: int
) -> SubjectData:
    def draw_window_offsets(std: float) -> Array:
        return rng.normal(0, std, (window_count, 1))

    def draw_noise(std: float) -> Array:
        return rng.normal(0, std, (window_count, window_length))

    pain_levels = rng.permutation(np.arange(window_count) % class_count)
    seconds = np.arange(window_length) / RATE_HZ
    relative_time = seconds / (window_length / RATE_HZ)
    # As in the real study, about a fifth of the subjects hardly respond.
    responsiveness = 0.15 if rng.random() < 0.2 else rng.lognormal(0, 0.3)
    pain = responsiveness * pain_levels[:, None] / (class_count - 1)
    response_curve = 1 / (1 + np.exp(-12 * (relative_time - rng.uniform(0.35, 0.6) - draw_window_offsets(0.05))))

    gsr = rng.uniform(2, 12) + draw_window_offsets(0.3) + draw_window_offsets(0.1) * relative_time + draw_noise(0.005)
    gsr = gsr + rng.lognormal(-0.7, 0.4) * np.maximum(0, pain + draw_window_offsets(0.4)) * response_curve

    heart_rate_bpm = rng.uniform(55, 85) + 6 * pain + draw_window_offsets(4)
    beat_phase = heart_rate_bpm / 60 * seconds + rng.random((window_count, 1))
    r_peaks = np.exp(-(((beat_phase % 1 - 0.5) / 0.02) ** 2))
    ecg = rng.lognormal(6.5, 0.3) * (r_peaks + draw_noise(0.03))

    emg_gain = rng.lognormal(2, 0.5)
    emg_envelope = np.exp(draw_window_offsets(0.2) + (0.3 * pain + draw_window_offsets(0.25)) * response_curve)
    emg = emg_gain * emg_envelope * draw_noise(1)

    labels = np.array([f"T{round(4 * level / (class_count - 1))}" for level in pain_levels])
    return SubjectData(subject_id, np.stack([gsr, ecg, emg], axis=1), labels)


def simulate_source(
    subject_count: int, window_count: int, window_length: int, class_count: int, seed: int
) -> DataSource:
    """Simulate `subject_count` subjects, each with `window_count` windows of `window_length` samples."""
    if subject_count < 2 or window_length < 2 or seed < 0 or not 2 <= class_count <= min(5, window_count):
        raise BlocknasError(
            "A simulation needs subjects ≥ 2, length ≥ 2, 2 to 5 classes, windows ≥ classes and seed ≥ 0, not "
            f"{subject_count} subjects, length {window_length}, {class_count} classes, {window_count} windows and "
            f"seed {seed}."
        )
    subject_bytes = 4 * len(CHANNELS) * window_count * window_length
    shape_text = f"{window_count:,} windows of {window_length:,} samples"
    if subject_count > MAX_SUBJECTS or subject_count * subject_bytes > MAX_BYTES:
        raise BlocknasError(
            f"{subject_count:,} subjects with {shape_text} are too many to simulate. "
            f"The limits are {MAX_SUBJECTS:,} subjects and {format_byte_size(MAX_BYTES)} of signals."
        )
    check_available_memory(f"A subject with {shape_text}", 10 * subject_bytes)

    def generate_subject(index: int) -> SubjectData:
        rng = np.random.default_rng([seed, index])
        return _simulate_subject(f"sim{index + 1:03}", rng, window_count, window_length, class_count)

    return DataSource("simulated", CHANNELS, RATE_HZ, subject_count, map(generate_subject, range(subject_count)))
