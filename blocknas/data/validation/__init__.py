"""The checks on imported data: subject ids, duplicated signals, values and classes."""
