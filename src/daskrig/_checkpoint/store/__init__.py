"""A checkpoint's folder on disk. Start at `folder`, which ties the others together.

`records` is the file of results, `manifest` says what they came from, and `lock` keeps a second
call out. `parts` are a reduction's combined results.
`growth` tells `daskrig submit` whether a driver got any further.
"""
