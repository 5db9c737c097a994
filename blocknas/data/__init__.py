"""Importers and the Zarr store. Never imports torch."""
