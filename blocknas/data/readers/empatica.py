"""Empatica E4 exports: one directory per session, with one file per sensor that begins with its start time and rate."""

import re
from pathlib import Path

from blocknas.data.channels import select_channel_names
from blocknas.data.empatica_files import SENSOR_UNITS, read_sensor_file, read_sensor_header
from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.data.source import DataSource, find_child_path, find_files, list_visible_entries
from blocknas.data.windowing.pipeline import create_windowed_source
from blocknas.data.windowing.recording import Recording, make_unread_sensor
from blocknas.data.windowing.recording_files import RecordingFiles, group_recording_files
from blocknas.errors import BlocknasError


def find_datasets(path: Path) -> list[Path]:
    return [path] if _find_session_directories(path) else []


def read_dataset(path: Path, options: ImportOptions) -> DataSource:
    session_directories = _find_session_directories(path)
    if not session_directories:
        raise BlocknasError(f"{path} holds no Empatica E4 export, such as S01/EDA.csv.")
    import_log = ImportLog()

    def read_recordings(file_group: RecordingFiles) -> list[list[Recording]]:
        return [_read_session(file_group.path, options, import_log)]

    file_groups = group_recording_files(path, session_directories, options, import_log)
    return create_windowed_source("empatica", file_groups, read_recordings, options, import_log)


def _find_session_directories(path: Path) -> list[Path]:
    if not path.is_dir():
        return []
    files = [file for file in find_files(path, ".csv") if file.stem.upper() in SENSOR_UNITS]
    if not any(map(read_sensor_header, files[: len(SENSOR_UNITS)])):
        return []
    return list(dict.fromkeys(file.parent for file in files))


def _read_session(directory: Path, options: ImportOptions, import_log: ImportLog) -> list[Recording]:
    files = {}
    for sensor in SENSOR_UNITS:
        file = find_child_path(directory, f"{sensor}.csv")
        if file:
            files[sensor] = file
    for file in list_visible_entries(directory):
        if file not in files.values():
            import_log.add_skipped_item("file", re.sub(r"\d+", "*", file.name), "not a sensor with a fixed rate")
    headers = {sensor: read_sensor_header(file) for sensor, file in files.items()}
    session_start_time = min((header.start_time for header in headers.values() if header), default=0)

    recordings = []
    unread_sensors = []
    for sensor, file in files.items():
        channels = [f"ACC_{axis}" for axis in "xyz"] if sensor == "ACC" else [sensor]
        header = headers[sensor]
        if not select_channel_names(channels, options):
            unread_sensors.append(make_unread_sensor(str(file), channels, header.rate_hz if header else None))
        elif header is None:
            raise BlocknasError(f"{file} does not start with a time and a rate. Skip it with --exclude {sensor}.")
        else:
            header = header._replace(start_time=header.start_time - session_start_time)
            recordings.append(read_sensor_file(file, header, channels, options, import_log))
    if not recordings:
        raise BlocknasError(
            f"{directory} has none of --channels. An E4 has ACC_x, ACC_y, ACC_z, BVP, EDA, HR and TEMP."
        )
    return recordings + unread_sensors
