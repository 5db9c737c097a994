"""Reading files and objects with MNE, and correcting what its readers assume or drop. MNE is imported lazily."""
