"""Names for a function and its items that another process, on another day, finds the same.

Start at `function`, which turns a call's snapshot into named parts, and `identity`, which compares
two sets of them. `parts` follows the code, `syntax` digests it, `content`, `values` and
`arrays` spell values, and `names` finds the texts in them that may name files. `keys` names items.
"""
