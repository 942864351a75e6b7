"""`labels=True`: one number for each object, however many tiles it crosses.

It takes two passes, and only the first calls the function. `_tiles.labelling` runs both.

    pieces    on a worker: the parts of objects that lie in one tile, as runs, and its seams
    objects   in the driver: matches neighbours' seams, and gives each object its number
    graph     connected components, for both

The second pass writes each tile's runs with those numbers, as any other result is written.
"""
