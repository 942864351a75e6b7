"""What `daskrig report` makes of a record. Start with `report.py`."""
