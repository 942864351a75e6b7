"""Stand-ins for the cluster code of other projects: `mintpy`, `clusterwrap` and `cars`."""

__all__: list[str] = []
