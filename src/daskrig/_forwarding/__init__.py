"""Show in the driver what tasks print, log and warn."""
