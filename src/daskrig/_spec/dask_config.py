"""Read dask-jobqueue's sections from Dask's configuration, without YAML's guesses at numbers."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from daskrig._errors import ConfigError
from daskrig._spec.messages import printable
from daskrig._spec.settings import Given, Layer
from daskrig._spec.validation import canonical
from daskrig._spec.yaml_reader import read

IN_MEMORY = "dask.config"
_PREFIX = "DASK_JOBQUEUE__"


def read_sections() -> dict[str, Layer]:
    """Merge files, variables and `dask.config.set`, in Dask's order. Names are canonical."""
    sections: dict[str, Layer] = {}
    try:
        found = [*_from_files(), *_from_variables(), *_from_memory()]
    except ConfigError:
        raise
    except (ValueError, TypeError) as error:  # the second for a key that isn't text
        summary = printable(str(error).partition(", original error")[0].partition("\n")[0])
        raise ConfigError(
            f"Dask can't read its configuration: {summary}. "
            "Correct the YAML in ~/.config/dask, /etc/dask or $DASK_CONFIG."
        ) from None
    for name, key, (value, origin) in found:
        section = sections.setdefault(canonical(name), {})
        earlier = section.get(canonical(key), Given(None, origin)).value
        if isinstance(earlier, Mapping) and isinstance(value, Mapping):
            value = {**earlier, **value}
        section[canonical(key)] = Given(value, origin)
    return sections


def search_paths() -> list[str]:
    import dask.config

    # Dask lists its paths once, on import.
    later = [os.environ.get("DASK_CONFIG", "")]
    return [path for path in dict.fromkeys([*dask.config.paths, *later]) if path]


def _files() -> Iterator[Path]:
    for path in map(Path, search_paths()):
        try:
            files = [path] if path.is_file() else sorted(path.iterdir())
        except OSError:
            continue
        for file in files:
            is_read = file == path or file.suffix.lower() in (".yaml", ".yml", ".json")
            if is_read and os.access(file, os.R_OK) and file.is_file():
                yield file


def _from_files() -> Iterator[tuple[str, str, Given]]:
    for file in _files():
        # Files about other things may use any YAML that Dask takes.
        data = read(file) if b"jobqueue" in file.read_bytes().replace(b"\0", b"") else None
        for name, key, section in _keys(data):
            origin = printable(f"{section.places[key]} (jobqueue.{name})")
            yield name, key, Given(section[key], origin)


def _from_variables() -> Iterator[tuple[str, str, Given]]:
    import dask.config

    for variable, text in os.environ.items():
        path = variable.removeprefix(_PREFIX).lower().split("__")
        if variable.startswith(_PREFIX) and len(path) > 1:
            value: Any = dask.config.collect_env({"DASK_VALUE": text})["value"]
            value = text if type(value) in (int, float) else value
            for key in reversed(path[2:]):
                value = {key: value}
            yield path[0], path[1], Given(value, f"${printable(variable)}")


def _from_memory() -> Iterator[tuple[str, str, Given]]:
    """Give the values that Dask holds, and did not get from its defaults, files or variables."""
    import dask.config

    # Dask collected the variables when it was imported, and they may have been set since.
    environments: list[Mapping[str, str]] = [{}, os.environ]
    loaded = [
        _flat(dask.config.merge(*dask.config.defaults, dask.config.collect(env=env)))
        for env in environments
    ]
    for place, value in _flat(dask.config.config).items():
        if not any(place in known and known[place] == value for known in loaded):
            yield *place, Given(value, IN_MEMORY)


def _flat(config: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    return {
        (canonical(str(name)), canonical(str(key))): section[key]
        for name, key, section in _keys(config)
    }


def _keys(config: object) -> Iterator[tuple[str, str, Any]]:
    """Walk `jobqueue.<name>.<key>`, giving each key's section too. Any level may be no mapping."""
    sections = config.get("jobqueue") if isinstance(config, Mapping) else None
    if isinstance(sections, Mapping):
        for name, section in sections.items():
            if isinstance(section, Mapping):
                yield from ((name, key, section) for key in section)
