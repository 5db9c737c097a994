"""Parsing file paths for the subject, the label and the sensor, and grouping files that were recorded together."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from blocknas.data.channels import SENSOR_NAME_PATTERN
from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.data.validation.subject_ids import (
    CONDITION_PATTERN,
    SUBJECT_ID_PATTERN,
    find_ambiguous_ids,
    normalize_id,
    resolve_subject_ids,
    strip_session,
)
from blocknas.errors import BlocknasError, format_list

# Directory names that do not identify a subject.
_GENERIC_DIRECTORY_PATTERN = re.compile(
    r"(raw|all)?[-_ ]?(data(set)?|raw|recordings?|records|signals|files|csv|edf|eeg|subjects)", re.IGNORECASE
)


@dataclass
class RecordingFiles:
    """The files that were recorded together: a single file, or one per sensor."""

    name: str  # the first file's path, relative to the imported directory
    files: dict[str, Path] = field(default_factory=dict)  # by sensor name, which is "" for a single file
    pattern_fields: dict[str, str] = field(default_factory=dict)  # the values of the placeholders in --pattern
    subject: str | None = None  # None if the files' content identifies the subjects

    @property
    def path(self) -> Path:
        return next(iter(self.files.values()))


def _decode_path(path: Path) -> str:
    """Return `path` in POSIX form, with bytes that are not UTF-8 replaced."""
    return os.fsencode(path.as_posix()).decode(errors="replace")


def format_relative_path(root: Path, file: Path) -> str:
    if file == root:
        return _decode_path(Path(root.resolve().name))
    return _decode_path(file.relative_to(root))


def _compile_pattern(pattern: str, is_greedy: bool) -> re.Pattern[str]:
    """Translate --pattern into a regular expression for the end of a path."""
    modifier = "" if is_greedy else "?"
    regex_parts = []
    group_names = set()
    for token in re.split(r"(\{\w*\}|\*)", pattern.replace("\\", "/").removeprefix("./").rstrip("/")):
        if token in ("*", "{}"):
            regex_parts.append(f"[^/]*{modifier}")
        elif re.fullmatch(r"\{[^\W\d]\w*\}", token):
            name = token[1:-1].lower()
            regex_parts.append(f"(?P={name})" if name in group_names else f"(?P<{name}>[^/]+{modifier})")
            group_names.add(name)
        else:
            regex_parts.append(re.escape(token))
    return re.compile(f"(?:^|/){''.join(regex_parts)}$", re.IGNORECASE)


def _parse_path(pattern: str, file: Path) -> dict[str, str] | None:
    """Return the placeholders' values, or None if `file` does not match. `pattern` may omit the file extension."""
    paths = [file.absolute()]
    has_extension = bool(file.suffix) and pattern.lower().endswith(file.suffix.lower())
    if not has_extension and not file.is_dir():
        paths.insert(0, file.absolute().with_suffix(""))
    for path in paths:
        lazy_match = _compile_pattern(pattern, is_greedy=False).search(_decode_path(path))
        greedy_match = _compile_pattern(pattern, is_greedy=True).search(_decode_path(path))
        if lazy_match is None or greedy_match is None:
            continue
        # If the two matches differ in the subject, the one whose subject has a digit is preferred.
        lazy_subject = lazy_match.groupdict().get("subject", "")
        greedy_subject = greedy_match.groupdict().get("subject", "")
        if lazy_subject == greedy_subject or any(map(str.isdecimal, lazy_subject)):
            return lazy_match.groupdict()
        if any(map(str.isdecimal, greedy_subject)):
            return greedy_match.groupdict()
        raise BlocknasError(
            f"--pattern {pattern} reads {file} as subject {lazy_subject} or {greedy_subject}. "
            "Make the pattern more specific."
        )
    return None


def match_file_pattern(
    root: Path, files: list[Path], options: ImportOptions, import_log: ImportLog
) -> dict[Path, dict[str, str]]:
    """Return the files that match --pattern, each with the values of the placeholders."""
    if not options.pattern:
        return {file: {} for file in files}
    fields_by_file = {}
    unmatched_names = []
    for file in files:
        fields = _parse_path(options.pattern, file)
        if fields is None:
            unmatched_names.append(format_relative_path(root, file))
        else:
            fields_by_file[file] = fields
    if not fields_by_file and options.model_input:
        import_log.add_message(f"No file matches the pattern {options.pattern}, so file names are not used.")
        return {file: {} for file in files}
    if not fields_by_file:
        raise BlocknasError(f"--pattern {options.pattern} matches none of {format_list(unmatched_names, 3)}.")
    for name in unmatched_names:
        import_log.add_skipped_item("file", name, "not named like --pattern")
    return fields_by_file


def _infer_sensor_names(relative_paths: dict[Path, str]) -> dict[Path, str]:
    """Name each file's sensor by the sensor words in its path, except those that all paths contain."""
    words_by_file = {}
    for file, relative_path in relative_paths.items():
        words_by_file[file] = dict.fromkeys(match[0].lower() for match in SENSOR_NAME_PATTERN.finditer(relative_path))
    common_words = set.intersection(*map(set, words_by_file.values()))
    sensor_names = {}
    for file, words in words_by_file.items():
        sensor_names[file] = "_".join(word for word in words if word not in common_words)
    return sensor_names


def _remove_words(text: str, words: list[str], prefix_pattern: str = "") -> str:
    """Remove each of `words`, with a preceding `prefix_pattern`, wherever it is not part of a longer word."""
    for word in filter(None, words):
        text = re.sub(rf"{prefix_pattern}(?<![a-z]){re.escape(word)}(?![a-z])", "", text, flags=re.IGNORECASE)
    return text


def _group_sensor_files(
    root: Path, fields_by_file: dict[Path, dict[str, str]], infer_sensors: bool, import_log: ImportLog
) -> list[RecordingFiles]:
    """Group the files whose paths differ only in the sensor name."""
    relative_paths = {file: format_relative_path(root, file) for file in fields_by_file}
    has_sensor_field = any("sensor" in fields for fields in fields_by_file.values())
    has_label_field = any("label" in fields for fields in fields_by_file.values())
    if infer_sensors and not has_sensor_field and not has_label_field:
        sensor_names = _infer_sensor_names(relative_paths)
    else:
        sensor_names = {file: fields.get("sensor", "") for file, fields in fields_by_file.items()}
    file_groups: dict[str, RecordingFiles] = {}
    for file, fields in fields_by_file.items():
        sensor_name = sensor_names[file]
        key = _remove_words(relative_paths[file], [sensor_name] if has_sensor_field else sensor_name.split("_"))
        file_group = file_groups.setdefault(key, RecordingFiles(relative_paths[file], pattern_fields=fields))
        file_group.files[sensor_name] = file
    has_inferred_groups = len(file_groups) < len(fields_by_file) and all(sensor_names.values())
    if not has_sensor_field and not has_inferred_groups:
        return [RecordingFiles(relative_paths[file], {"": file}, fields) for file, fields in fields_by_file.items()]
    sensors_text = format_list(dict.fromkeys(sensor_names.values()))
    import_log.add_message(f"The files of the sensors {sensors_text} are aligned by their timestamps.")
    return list(file_groups.values())


def _get_path_components(file_group: RecordingFiles) -> list[str]:
    """Return the directory names and the stem of `file_group.name`, without the sensor name."""
    path = PurePosixPath(file_group.name)
    stem = path.name if file_group.path.is_dir() else path.stem.removesuffix(".fif")
    sensor_words = next(iter(file_group.files)).split("_")
    components = []
    for component in (*path.parent.parts, stem):
        component = _remove_words(component, sensor_words, prefix_pattern="[-_ .]*")
        if component:
            components.append(component.strip("-_ .") if len(file_group.files) > 1 else component)
    return components or [path.stem]


def _make_ambiguity_error(root: Path, names: list[str], problem: str) -> BlocknasError:
    return BlocknasError(
        f"{root}: {format_list(names, 4)} {problem}, and one person must be one subject. Locate the subject in the "
        'path, as in --pattern "{subject}_{session}.csv" or "{session}/{subject}.csv", or give --ids exact if each '
        "name is a different person."
    )


def _strip_leading_directories(paths: list[list[str]], strip_sessions: bool) -> list[list[str]]:
    """Remove leading directories with generic names, such as `data`, and with `strip_sessions` those like `day1`."""

    def is_removable(name: str) -> bool:
        return bool(_GENERIC_DIRECTORY_PATTERN.fullmatch(name)) or (strip_sessions and not strip_session(name))

    while all(len(components) > 1 and is_removable(components[0]) for components in paths):
        paths = [components[1:] for components in paths]
    return paths


def _check_top_level_names(root: Path, paths: list[list[str]]) -> None:
    """Raise if the first components of `paths` may name sessions, conditions or groups of subjects."""
    names = list(dict.fromkeys(components[0] for components in paths))
    session_names = [name for name in names if not strip_session(name)]
    if session_names:
        raise _make_ambiguity_error(root, session_names, "may name sessions")
    condition_names = [name for name in names if CONDITION_PATTERN.fullmatch(name)]
    if condition_names:
        raise _make_ambiguity_error(root, condition_names, "may name conditions")
    nested_ids: set[str] = set()
    for components in paths:
        matches = map(SUBJECT_ID_PATTERN.match, components[1:])
        nested_ids.update(normalize_id(match[0]) for match in matches if match)
    if len(nested_ids) > 1 and not any(SUBJECT_ID_PATTERN.match(name) or name[0].isdecimal() for name in names):
        raise _make_ambiguity_error(root, names, "may not be subjects, since they contain names like subject ids")


def _infer_subject_names(
    root: Path, file_groups: list[RecordingFiles], options: ImportOptions, import_log: ImportLog
) -> list[str]:
    """Name each group's subject after its top-level directory, or else after its file."""
    uses_exact_ids = options.ids == "exact" or bool(options.model_input)
    paths = [_get_path_components(file_group) for file_group in file_groups]
    paths = _strip_leading_directories(paths, strip_sessions=not uses_exact_ids)
    names = [components[0] for components in paths]
    if uses_exact_ids or len(file_groups) == 1:
        return names
    _check_top_level_names(root, paths)
    sessions_by_subject = defaultdict(list)
    for name in dict.fromkeys(names):
        sessions_by_subject[strip_session(name)].append(name)
    example_subject, example_sessions = max(sessions_by_subject.items(), key=lambda item: len(item[1]))
    if len(example_sessions) > 1:
        import_log.add_message(
            f"Names that differ in a session are one subject: {example_subject} is {format_list(example_sessions, 4)}."
        )
        names = [strip_session(name) for name in names]
    if options.ids is None:
        ambiguous_names = find_ambiguous_ids(list(dict.fromkeys(names)))
        if ambiguous_names:
            raise _make_ambiguity_error(root, ambiguous_names, "may be one person's recordings")
    return names


def group_recording_files(
    root: Path,
    files: list[Path],
    options: ImportOptions,
    import_log: ImportLog,
    infer_sensors: bool = False,
    has_subject_column: bool = False,
) -> list[RecordingFiles]:
    """Group `files` into recordings, and assign their subject ids.

    With `infer_sensors`, sensor names in the paths are detected even without `{sensor}` in --pattern. With
    `has_subject_column`, the files' content identifies the subjects, unless --pattern has `{subject}`.
    """
    fields_by_file = match_file_pattern(root, files, options, import_log)
    file_groups = _group_sensor_files(root, fields_by_file, infer_sensors, import_log)
    if "subject" in file_groups[0].pattern_fields:
        names = [file_group.pattern_fields["subject"] for file_group in file_groups]
    elif has_subject_column:
        return file_groups
    else:
        names = _infer_subject_names(root, file_groups, options, import_log)
    return assign_subject_ids(file_groups, names, options, import_log, root)


def assign_subject_ids(
    file_groups: list[RecordingFiles],
    names: list[str],
    options: ImportOptions,
    import_log: ImportLog,
    source_name: object,
) -> list[RecordingFiles]:
    """Set the subject of each of `file_groups`, in place, to the resolved id of its entry in `names`."""
    id_by_name = resolve_subject_ids(names, options, import_log, source_name)
    for file_group, name in zip(file_groups, names, strict=True):
        file_group.subject = id_by_name[name]
    return file_groups
