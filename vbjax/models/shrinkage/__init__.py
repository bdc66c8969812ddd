"""Dynamic shrinkage processes, for trends and for regressions."""
