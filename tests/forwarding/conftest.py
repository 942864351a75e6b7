from foreign_clusters import foreign  # noqa: F401
