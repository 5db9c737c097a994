"""The run directory and its records, locks, atomic files, and the address of the study database."""
