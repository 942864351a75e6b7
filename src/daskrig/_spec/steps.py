"""The steps that users write. No `repr` or message here shows a value that may be a secret."""

import os
import re
from collections.abc import Callable
from typing import Any

from daskrig._errors import ConfigError

PathName = str | os.PathLike[str]


class Step:
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(repr(self))


class Env(Step):
    """Set environment variables on every worker.

    ```python
    daskrig.Env("AWS_*", GDAL_CACHEMAX="512")
    ```

    Args:
        *names: Variables to copy from the driver, by name or by a pattern with `*` and `?`.
        **values: Variables to set, or with `None` to remove.
    """

    __module__ = "daskrig"

    def __init__(self, /, *names: str, **values: PathName | float | None) -> None:
        self.names = tuple(_variable(name, "Env") for name in names)
        self.values = {_variable(name, "Env"): _value(name, v) for name, v in values.items()}

    def __repr__(self) -> str:
        return f"Env({', '.join([*map(repr, self.names), *(f'{n}=***' for n in self.values)])})"


class Upload(Step):
    """Send a module, a package's folder, a zip or a wheel to every worker, which can import it.

    ```python
    daskrig.Upload("analysis/")
    ```

    Any other file is data. Tasks find it under `distributed.get_worker().local_directory`.
    """

    __module__ = "daskrig"

    def __init__(self, path: PathName) -> None:
        self.path = _path(path, "Upload")

    def __repr__(self) -> str:
        return f"Upload({self.path!r})"


class Secret(Step):
    """Keep a private copy of a file on every worker, and send it again when it changes.

    ```python
    daskrig.Secret("/tmp/x509up_u1000", env="X509_USER_PROXY")
    ```

    Args:
        path: The driver's file.
        env: The variable in which workers find the path of their copy.
    """

    __module__ = "daskrig"

    def __init__(self, path: PathName, env: str = "X509_USER_PROXY") -> None:
        self.path = _path(path, "Secret")
        self.env = _variable(env, "Secret")

    def __repr__(self) -> str:
        # Somebody who passes the secret itself in place of a path must not see it recorded.
        return f"Secret(env={self.env!r})"


class Aws(Step):
    """Give every worker the driver's AWS credentials as variables, and renew temporary ones.

    ```python
    daskrig.Aws(profile="survey", region="us-west-2")
    ```

    Args:
        profile: One of the user's AWS profiles. By default, botocore's usual search decides.
        region: By default, the profile's.
        endpoint: The URL of an S3 server other than Amazon's.
        file: A credentials file to read in place of `~/.aws/credentials`.
    """

    __module__ = "daskrig"

    def __init__(
        self,
        profile: str | None = None,
        region: str | None = None,
        endpoint: str | None = None,
        file: PathName | None = None,
    ) -> None:
        for name, value in (("profile", profile), ("region", region), ("endpoint", endpoint)):
            if not isinstance(value, str | None):
                raise ConfigError(f"The {name} of `Aws` must be text, not {_kind(value)}.")
        if endpoint and not re.match(r"https?://[^/\s]", endpoint, re.IGNORECASE):
            raise ConfigError("The endpoint of `Aws` must be a URL: https://s3.example.org.")
        self.profile = profile
        self.region = region
        self.endpoint = endpoint
        self.file = None if file is None else _path(file, "Aws")

    def __repr__(self) -> str:
        return f"Aws({', '.join(f'{name}=***' for name, value in vars(self).items() if value)})"


class Install(Step):
    """Install packages with pip, once per node, into a private folder that workers import from.

    ```python
    daskrig.Install("uproot==5.6.0", "https://example.org/analysis.zip")
    ```

    Args:
        *requirements: Each is a line of a requirements file, or an archive on the driver's disk.
    """

    __module__ = "daskrig"

    def __init__(self, *requirements: PathName) -> None:
        if not requirements:
            raise ConfigError('`Install` needs a requirement: Install("uproot==5.6.0").')
        self.requirements = tuple(_text(line, "Install").strip() for line in requirements)
        if any(len(line.splitlines()) != 1 for line in self.requirements):
            raise ConfigError("Give `Install` each requirement as an argument of its own.")

    def __repr__(self) -> str:
        return f"Install({', '.join(repr(without_logins(line)) for line in self.requirements)})"


class Preload(Step):
    """Build `factory(*args, **kwargs)` once per worker, for `preloaded(name)` to return.

    ```python
    daskrig.Preload("model", load_model, "weights.npz")
    ```

    A context manager is entered, and is closed when its worker ends.
    """

    __module__ = "daskrig"

    def __init__(
        self, name: str, factory: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> None:
        if not isinstance(name, str):
            raise ConfigError('`Preload` takes a name first: Preload("model", load, path).')
        if not callable(factory):
            raise ConfigError(
                f"`Preload` takes a function that builds {name!r}, not {_kind(factory)}. "
                f"Write Preload({name!r}, load, path), not Preload({name!r}, load(path))."
            )
        self.name = name
        self.factory = factory
        self.args = args
        self.kwargs = kwargs

    def __repr__(self) -> str:
        return f"Preload({self.name!r}, {name_of(self.factory)})"


def name_of(step: Any) -> str:
    """Name a callable or a plugin without its `repr`, which may show its arguments."""
    step = getattr(step, "func", step)
    return str(getattr(step, "__name__", type(step).__name__))


def without_logins(text: str) -> str:
    """Hide the passwords and query strings of URLs."""
    text = re.sub(r"(?<=://)[^/\s]+(?=@)", "***", text)
    return re.sub(r"(://[^\s?]{0,2000}\?)[^\s'\"]+", r"\1***", text)


def _kind(value: object) -> str:
    return f"a value of type {type(value).__name__}"


def _text(value: object, step: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        hint = " Pass the entries one by one." if isinstance(value, list | tuple) else ""
        raise ConfigError(f"`{step}` takes text, not {_kind(value)}.{hint}")
    if not text.strip() or "\0" in text:
        raise ConfigError(f"`{step}` needs text that is not empty and holds no NUL character.")
    return text


def _path(value: object, step: str) -> str:
    return os.path.abspath(os.path.expanduser(_text(value, step)))


def _variable(value: object, step: str) -> str:
    if isinstance(value, dict):
        raise ConfigError(f"`{step}` takes variables as keywords: write {step}(**variables).")
    name = _text(value, step)
    if re.search(r"[=\s]", name):
        raise ConfigError(
            f"`{step}` was given a variable's name that holds a space or `=`. "
            'To set one, write Env(NAME="value"), or in a profile `env: {NAME: value}`.'
        )
    return name


def _value(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) and not hasattr(value, "__float__"):
        raise ConfigError(f"In `Env`, {name} must be text, a number or a path, not {_kind(value)}.")
    text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if "\0" in text:
        raise ConfigError(
            f"In `Env`, {name} holds a NUL character, which no variable can. Remove it."
        )
    return text
