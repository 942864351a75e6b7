"""Names for a function and its items that another process, on another day, finds the same.

Start at `function`, which turns a call's snapshot into named parts.

    identity        compares two sets of parts
    parts           follows the code, and fills a `table`; `classes` says what counts in a class
    syntax          digests of code
    content         spells a value; `arrays` adds libraries' objects, and `values` a function's
    names           the texts in a value that may name files
    keys            names items

`parts` reads the same bytecode as the snapshot's `reach`, but takes its own way through it. A
worker needs all that may matter. A checkpoint needs only what does, under names that are stored.
"""
