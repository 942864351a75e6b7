"""Use a cluster that runs elsewhere: the driver's side, and the scheduler's."""
