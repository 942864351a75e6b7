"""What `ssh` and `allocation` share: each job is a command that runs a launcher on a host."""
