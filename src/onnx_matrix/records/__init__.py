"""Results, the records that store them, and the changes between two records."""
