"""The design of an experiment from pre-treatment data: its power, and which units to treat."""
