"""Stand-ins for the cluster code of other projects: `mintpy`, `clusterwrap` and `cars`.

Each has an `install()` in its `__init__`, which is where to start. They keep their project's names
and arguments, turn those into a `Spec` with the help of `_settings.py`, and call `Cluster`.
"""

__all__: list[str] = []
