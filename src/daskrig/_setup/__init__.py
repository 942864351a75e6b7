"""Run setup steps on every worker."""
