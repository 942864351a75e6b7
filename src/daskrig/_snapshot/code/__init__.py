"""Which code is the user's, and what it reads and changes. Nothing here runs any of it.

Start at `bytecode`, whose `reads` both the account and a checkpoint's fingerprint go by.

    user_code     the user's, or a library's?
    sources       the text of the user's modules, as it was imported
    script        all the user's code that may have run in the driver
    bytecode      what a function reads and changes
    instructions  what one instruction does with its variable
    cache_uses    whether a variable is only a cache, a counter or a log
    culprits      the name by which code knows an object, for an error
"""
