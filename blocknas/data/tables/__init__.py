"""Reading tables from delimited text, in its common dialects, and from Parquet."""

from blocknas.data.tables.files import read_table
from blocknas.data.tables.table import Table

__all__ = ["Table", "read_table"]
