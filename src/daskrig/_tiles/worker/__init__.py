"""What runs on a worker for each tile. The driver uses it for what workers can't read.

work            read the blocks, call the function, crop and write. Start here
boundary        fills a halo beyond the array's edge
cache           decodes each chunk once
shared_memory   carries blocks and results between processes on one machine
"""
