"""Import Dask sooner."""

from functools import partial
from importlib import import_module


def import_dask() -> None:
    """Have it read its default settings with YAML's parser in C, which saves about 40 ms."""
    import yaml

    usual = yaml.safe_load
    if yaml.__with_libyaml__:
        yaml.safe_load = partial(yaml.load, Loader=yaml.CSafeLoader)
    try:
        import_module("distributed")
    finally:
        yaml.safe_load = usual
