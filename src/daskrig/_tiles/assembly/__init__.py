"""In the driver: from finished tiles to published outputs. Start at `assembly`.

assembly      checks and starts the outputs, takes tiles, marks gaps, and publishes
inheritance   what a result keeps of its sources' descriptions
resume        the same with a checkpoint: what it holds, and what can be taken up
recorder      adds tiles to the checkpoint once their data is on the disk
identity      how a checkpoint knows its grid, sources and outputs again
tile_store    holds what tiles return that is no array
"""
