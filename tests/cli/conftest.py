from sites import desk  # noqa: F401
