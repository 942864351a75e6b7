"""What is released is kept. `public_surface.txt` may gain lines, and never lose or change one."""

import dataclasses
import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import click
import pytest
import scripts

from daskrig._cli import main
from daskrig._dispatch.options import Options


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return found.replace(parameters=parameters, return_annotation=found.empty)


def describe(path, value):
    if dataclasses.is_dataclass(value) and value.__name__ in ("Spec", "Outcome", "Tile"):
        yield from (f"{path}.{field.name}" for field in dataclasses.fields(value))
    elif inspect.isfunction(value) or inspect.isfunction(getattr(value, "__init__", None)):
        yield f"{path}{signature(value)}"
    else:
        yield path
    if inspect.isclass(value):
        for name, member in inspect.getmembers(value):
            if name.startswith("_") or hasattr(Exception, name):
                continue
            if inspect.isfunction(member) or inspect.ismethod(member):
                yield f"{path}.{name}{signature(member)}"
            elif isinstance(member, property):
                yield f"{path}.{name}"


def surface():
    for name in ("", ".compat.mintpy", ".compat.clusterwrap", ".compat.cars"):
        module = importlib.import_module(f"daskrig{name}")
        for export in module.__all__:
            yield from describe(f"daskrig{name}.{export}", getattr(module, export))
    yield from (f"option {field.name}={field.default!r}" for field in dataclasses.fields(Options))
    context = click.Context(main)
    for name in main.list_commands(context):
        for parameter in main.get_command(context, name).params:
            yield from (f"command {name} {flag}" for flag in parameter.opts)


def test_the_public_names_signatures_settings_commands_and_flags_are_as_released():
    pinned = Path(__file__).with_name("public_surface.txt").read_text().splitlines()
    assert sorted(surface()) == sorted(pinned)


@pytest.mark.slow
def test_the_core_imports_no_extra(tmp_path):
    out, _ = scripts.run(
        tmp_path,
        """
        import importlib, pkgutil, sys
        import daskrig, numpy

        with daskrig.Cluster(workers=1) as cluster:
            cluster.tiles(numpy.negative, numpy.ones((4, 4)), "out.npy")
            print(*cluster.submit(lambda: list(sys.modules)).result())
        for module in pkgutil.walk_packages(daskrig.__path__, "daskrig."):
            if not module.name.endswith(("__main__", "compat.cars._cluster")):
                importlib.import_module(module.name)
        print(*sys.modules)
        """,
    )
    extras = {"bokeh", "botocore", "dask_gateway", "h5py", "rasterio", "xarray", "zarr"}
    extras |= {"IPython", "matplotlib", "pandas", "scipy", "skimage"}
    assert {"numpy", "daskrig._cli"} <= set(out.split())
    assert not extras.intersection(out.split())


@pytest.mark.slow
def test_users_code_gets_useful_types(tmp_path):
    pytest.importorskip("mypy", reason="`make lint` installs mypy")
    root = Path(__file__).parents[1]
    command = [sys.executable, "-m", "mypy", "--config-file=", "--no-site-packages"]
    command += [
        "--follow-imports=silent",
        "--warn-unused-ignores",
        f"--cache-dir={tmp_path}",
        "tests/typed_use.py",
    ]
    variables = {**os.environ, "MYPYPATH": "src"}
    checked = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_windows_gets_a_clear_message(tmp_path):
    source = """
        import sys

        sys.platform = "win32"
        try:
            import daskrig
        except ImportError as error:
            print(error)
        """
    assert "WSL" in scripts.run(tmp_path, source)[0]
