"""What runs in workers and nannies that daskrig did not start."""
