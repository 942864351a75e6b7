"""Jobs on batch schedulers."""
