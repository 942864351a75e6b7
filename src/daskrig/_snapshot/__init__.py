"""The serial rule: one account of a call's code and state, taken when the call is made.

The same account is sent to workers, tells them what to replace, and is compared by checkpoints.

In the driver, start at `snapshot`:

    snapshot      pickles a function and its items' arguments
    picklers      meet the code in them, and leave out what workers import
    reach         finds the variables, modules and libraries that they depend on
    ownership     decides which of a module's variables belong to each worker, or are caches
    context       environment variables and setup steps
    user_code, sources, script, bytecode      what the code is, and what it reads

On a worker, start at `restore`:

    restore       puts the account in place for each batch, and takes it away again
    modules       imports the user's modules from the driver's text
    caches        what those modules may keep from call to call
    variables     reads, writes and compares one variable
    opened_files  notes the files that items open

On both sides: `pickling`, `references`, `classes`, `settings`, `generators` and `mapped_arrays`.

The script travels by value, so each call has a copy of its own. The user's modules are imported on
the worker, because their import may build what can't travel, such as a connection. The driver's
values are laid over theirs while a batch runs.
"""
