"""Put a call's account in place on a worker, for one batch.

Start at `restore`.

    restore       begins and ends a batch
    loading       unpickles the account
    turns         makes a batch wait for those that it can't run beside
    sharing       decides whether two batches can share a variable, and checks that they could
    overlay       lays the driver's values over the worker's, and takes them away again
    environ       takes away the environment variables that items set
    modules       imports the user's modules from the driver's text
    caches        what those modules may keep from call to call
    opened_files  notes the files that items open
"""
