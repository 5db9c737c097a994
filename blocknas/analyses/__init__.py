"""Analyses that rerun a finished run's protocol on variants of it. Each has one module, listed in `registry`.

Planning also runs on a login node, so these modules import numerical libraries only where they summarize.
"""
