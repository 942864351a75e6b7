"""A worker's side of its setup."""
