"""Cutting continuous recordings into windows. Readers of recordings call `pipeline.create_windowed_source`."""
