"""The driver's side of worker setup."""
