"""The HTML report, its figures and templates, and the summary as text."""
