"""Run a function over the tiles of arrays that may be larger than memory."""
