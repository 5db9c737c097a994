"""The options of an import, and the signal metadata that a store and its models save with them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from blocknas.config.section import SettingsSection
from blocknas.config.settings import CaseInsensitive, NameList
from blocknas.errors import BlocknasError

ALL_CHANNELS = "all"
# These options change the signal values, so inference data must use the same settings as the training data.
PREPROCESSING_OPTIONS = ("band", "notch", "centre")


def _parse_mapping(value: object) -> object:
    """Parse `a=1,b=2` into a dict. A value without a name applies to all channels."""
    if isinstance(value, Mapping):
        return {str(key): entry for key, entry in value.items()}
    items = [item.rpartition("=") for item in str(value).split(",") if item.strip()]
    return {name.strip() or ALL_CHANNELS: entry.strip() for name, _, entry in items}


def _parse_frequencies(value: object) -> object:
    """Parse comma-separated text, a sequence or one number into a list. An empty entry becomes 0."""
    if isinstance(value, str):
        return [item.strip() or 0 for item in value.split(",")]
    if isinstance(value, list | tuple):
        return [item or 0 for item in value]
    return [value]


PositiveFloat = Annotated[float, Field(gt=0)]
CutoffFrequency = Annotated[float, Field(ge=0)]
NameMapping = Annotated[dict[str, str], BeforeValidator(_parse_mapping)]
WindowingMode = Literal["spans", "points", "whole"]


class EpochBaseline(SettingsSection):
    """The span whose mean MNE has subtracted from each epoch, in seconds from the event. It includes both ends."""

    start: float
    end: float
    channels: list[str]


class SignalMetadata(SettingsSection):
    """The properties of imported data that inference data must match. The field names are stored keys."""

    channels: list[str] = []  # of the input, in its order
    units: dict[str, str] = {}
    rate_hz: float | None = None  # before resampling
    stamp_step: float | None = None  # the step between timestamps, if their unit is unknown
    cut: WindowingMode | None = None  # windows tile labelled spans, start at point events, or tile whole recordings
    has_point_events: bool = False  # events without a duration gave windows, beside the spans
    epoch_start: float | None = None  # if the data came as epochs, the seconds from the event to the first window
    windows_per_epoch: int | None = None  # set if those epochs were cut around events
    epoch_baseline: EpochBaseline | None = None
    eda_padding: Literal["constant"] | None = None  # BioVid; None is scipy's default, which 0.1.0 used


class ModelInputSpec(SignalMetadata):
    """The signal metadata of a model's training data, and the shape of the model's input."""

    input_channels: list[str]  # the subset of `channels` that the model takes
    stored_length: int  # samples per stored window, before cropping

    @property
    def takes_event_windows(self) -> bool:
        """Whether the windows have fixed positions around events, as opposed to tiling spans."""
        return self.cut == "points" or self.windows_per_epoch is not None


class ImportOptions(SettingsSection):
    """The options of `blocknas import`, where each is described."""

    layout: Annotated[str | None, CaseInsensitive] = None
    drop_bad: bool = False
    rate: PositiveFloat | None = None
    channels: NameList | None = None
    exclude: NameList = []
    axes: Annotated[Literal["channels-first", "channels-last"] | None, CaseInsensitive] = None

    subject: str | None = None
    pattern: str | None = None
    ids: Annotated[Literal["exact", "merge"] | None, CaseInsensitive] = None
    same: NameMapping = {}
    allow_shared: bool = False

    label: str | None = None
    events: Path | None = None
    labels: Path | None = None
    annotator: str | None = Field(default=None, pattern=r"^\w+$")
    trigger: str | None = None
    ignore: NameList = []
    rename: NameMapping = {}

    columns: NameList | None = None
    decimal: Literal[".", ","] | None = None
    sensor: str | None = None
    time: str | None = None
    time_unit: Annotated[Literal["min", "s", "ms", "us", "ns"] | None, CaseInsensitive] = None
    max_gap: PositiveFloat | None = None

    window: str | None = None
    stride: str | None = None
    offset: float | None = None
    per_event: bool = False

    scale: Annotated[dict[str, float], BeforeValidator(_parse_mapping)] = {}
    band: Annotated[tuple[CutoffFrequency, CutoffFrequency], BeforeValidator(_parse_frequencies)] | None = None
    notch: Annotated[list[PositiveFloat], BeforeValidator(_parse_frequencies)] = []
    resample: PositiveFloat | None = None
    centre: NameList = []

    facts: SignalMetadata = SignalMetadata()  # set by the import; `facts` is the stored key
    model_input: ModelInputSpec | None = None  # set for inference, where the data may lack labels and subjects

    @property
    def has_filter(self) -> bool:
        return bool(self.band or self.notch)

    @property
    def has_signal_transform(self) -> bool:
        """Whether preprocessing can make two copies of a signal differ if they start at different samples."""
        return bool(self.has_filter or self.resample or self.centre)

    @property
    def requested_channels(self) -> list[str] | None:
        """The channels to read from recordings: --channels, or else the model's input channels if they have names."""
        if self.channels:
            return self.channels
        if self.model_input and not all(map(str.isdecimal, self.model_input.input_channels)):
            return self.model_input.input_channels
        return None

    @property
    def window_start(self) -> float | None:
        """The seconds from an event to its window, or None unless --offset, the model or the store fixes them."""
        metadata = self.model_input or self.facts
        if self.offset is not None and (self.model_input is None or metadata.epoch_start is not None):
            return self.offset
        if metadata.epoch_start is not None:
            return metadata.epoch_start
        return (self.offset or 0.0) if metadata.cut == "points" else None

    def describe_preprocessing(self) -> list[str]:
        """Describe the preprocessing steps in the order in which they are applied."""
        steps = [f"{name} scaled by {factor:g}" for name, factor in self.scale.items()]
        steps.extend(f"notch at {line_frequency:g} Hz" for line_frequency in self.notch)
        if self.band:
            low_hz, high_hz = self.band
            steps.append(f"band {low_hz:g} to {high_hz:g} Hz" if high_hz else f"above {low_hz:g} Hz")
        if self.resample:
            steps.append(f"resampled to {self.resample:g} Hz")
        offset = self.offset or self.facts.epoch_start
        if offset:
            steps.append(f"offset {offset:g} s")
        if self.centre:
            steps.append(f"{', '.join(self.centre)} centred")
        return steps

    def copy_with_metadata(self, **metadata: object) -> "ImportOptions":
        return self.model_copy(update={"facts": self.facts.model_copy(update=metadata)})

    def dump_for_store(self) -> dict[str, object]:
        """Serialize the non-default options. Paths lose their directories, since models are shared with others."""
        paths = {"events": self.events, "labels": self.labels}
        file_names = {key: Path(path.name) for key, path in paths.items() if path}
        return self.model_copy(update=file_names).model_dump(mode="json", exclude_defaults=True)


def is_disabled(option_value: str | None) -> bool:
    return option_value is not None and option_value.lower() == "none"


def parse_sample_count(option_name: str, text: str, rate_hz: float | None) -> int:
    """Convert a sample count (`200`) or a duration (`2s`, `500ms`, `1min`) to samples."""
    match = re.fullmatch(r"(\d+)|(\d*[.,]?\d+) *(s|ms|min)", text.strip().lower())
    if not match:
        raise BlocknasError(f"--{option_name} takes samples (200) or a duration (2s, 500ms), not {text!r}.")
    samples, duration, unit = match.groups()
    if samples:
        sample_count = int(samples)
    elif rate_hz is None:
        raise BlocknasError(f"--{option_name} {text} needs --rate, in samples per second, or --time-unit.")
    else:
        seconds_per_unit = {"s": 1, "ms": 1e-3, "min": 60}[unit]
        sample_count = round(float(duration.replace(",", ".")) * rate_hz * seconds_per_unit)
    if sample_count < 1:
        raise BlocknasError(f"--{option_name} {text} is less than one sample.")
    return sample_count
