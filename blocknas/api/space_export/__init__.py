"""Exporting a search space from a notebook cell as a Python file, which worker processes can load."""
