"""Everything that is derived from a run directory: progress, tables, statistics, the audit and the report."""
