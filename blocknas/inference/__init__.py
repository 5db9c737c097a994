"""Deployed models: the export, the model card and predictions on new data."""
