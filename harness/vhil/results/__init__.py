"""What a run records, and the reports made from it."""
