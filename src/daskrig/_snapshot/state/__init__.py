"""Each kind of state that a call takes along. Driver and worker both use these.

Start at `variables`: an account is mostly a list of those.

    header         what a worker must know before it unpickles them
    references     how it finds its own copy of a module, function or class
    pickling       functions and classes that travel by value
    digests        whether two values are equal
    settings, generators, mapped_arrays, futures      one kind of state each
"""
