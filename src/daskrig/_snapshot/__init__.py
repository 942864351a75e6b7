"""The serial rule: one account of a call's code and state, taken when the call is made.

The same account is sent to workers, tells them what to replace, and is compared by checkpoints.
The script travels by value, so each call has a copy of its own. The user's modules are imported on
the worker, because their import may build what can't travel, such as a connection. The driver's
values are laid over theirs while a batch runs.

In the driver, start at `snapshot`:

    snapshot      what a call holds: its account, and the pickler of its items
    recent        knows when an earlier account still holds, so that a loop of `submit` is cheap
    account       writes the account, part by part
    picklers      meet the code in a value, and leave out what workers import
    reach         follows that code to modules and their variables, and notes its `findings`
    unnamed       what the code depends on without naming it: patches, seeds, `eval`
    ownership     which of a module's variables belong to each worker, or are caches (`cache_uses`)
    context       environment variables and setup steps

What the code is, and what it does:

    user_code     the user's, or a library's?
    sources       the text of the user's modules, as it was imported
    script        all the user's code that may have run in the driver
    bytecode      what a function reads and changes, from its `steps`

On a worker, start at `restore`:

    restore       loads the account, and decides when each batch may begin
    overlay       lays the driver's values over the worker's, and takes them away again
    environ       takes away the environment variables that items set
    modules       imports the user's modules from the driver's text
    caches        what those modules may keep from call to call
    opened_files  notes the files that items open

On both sides:

    columns, items                arguments and results, to bytes and back
    header, variables, references what an account is made of
    pickling, classes, futures, generators, mapped_arrays, settings      each kind of state
    identities                    objects that equal only themselves
    digests, culprits             compare values, and name one in an error
"""
