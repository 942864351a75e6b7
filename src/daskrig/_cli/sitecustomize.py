"""The `sitecustomize` of a command under `daskrig run`, whose Python may not have daskrig.

Given a scheduler's address, Dask refuses `Client(n_workers=4)`. Here such arguments are dropped,
and `dashboard_link` is None, not an error, when there is no dashboard.
"""

import functools
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _drop_local_arguments(client: type) -> None:
    import inspect

    start = vars(client)["__init__"]
    own = inspect.signature(start).parameters

    @functools.wraps(start)
    def start_on_the_cluster(
        self: object, address: object = None, *args: object, **kwargs: object
    ) -> None:
        local = [name for name in kwargs if name not in own]
        if local and address is None:
            names = ", ".join(local)
            sys.stderr.write(
                f"daskrig: Client() uses the cluster of `daskrig run`, and ignores {names}.\n"
            )
            kwargs = {name: value for name, value in kwargs.items() if name not in local}
        start(self, address, *args, **kwargs)

    client.__init__ = start_on_the_cluster  # type: ignore[misc]


def _allow_no_dashboard(client: type) -> None:
    link = vars(client)["dashboard_link"].fget

    def link_or_none(self: object) -> object:
        try:
            return link(self)
        except KeyError:
            return None

    client.dashboard_link = property(link_or_none)  # type: ignore[attr-defined]


class _WhenDaskLoads:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "distributed.client":
            return None
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        spec = importlib.util.find_spec(name)
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_adapt(module: ModuleType) -> None:
            load(module)
            _drop_local_arguments(module.Client)
            _allow_no_dashboard(module.Client)

        spec.loader.exec_module = load_and_adapt  # type: ignore[method-assign]
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _WhenDaskLoads())  # type: ignore[arg-type]
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    # This file hides the site's own, which must still run.
    _own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = _own
