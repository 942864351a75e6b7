"""The serial rule: one account of a call's code and state, taken when the call is made.

The same account is sent to workers, tells them what to replace, and is compared by checkpoints.
The script travels by value, so each call has a copy of its own. The user's modules are imported on
the worker, because their import may build what can't travel, such as a connection. The driver's
values are laid over theirs while a batch runs.

Start at `snapshot`, and then go to `worker/restore`. Each line imports only from those below it.

    snapshot             what a call holds: its account, and the pickler of its items
    driver/              takes the account
    items, columns       arguments and results, to bytes and back
    worker/              puts the account in place
    identities, classes  keep an object, or a class of the script, the same one on both sides
    state/               each kind of state, and what an account is made of
    context              a cluster's environment variables and setup steps
    code/                which code is the user's, and what it reads and changes

Checkpoints name functions in `identities` and `classes`, so those two can't move.
"""
