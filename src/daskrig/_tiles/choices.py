"""`daskrig.Output`: a path, with choices about how the result is stored there."""

import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from daskrig._errors import ConfigError

# Readers would change the values or the place by these.
_RESERVED = ("scale_factor", "add_offset", "missing_value", "coordinates", "grid_mapping")
_SYNONYMS = {"gzip": "deflate", "zlib": "deflate", "false": "none"}


@dataclass(frozen=True)
class Output:
    """A path for `tiles` to write, with choices. One that its format can't honour is refused.

    ```python
    cluster.tiles(hillshade, "dem.tif", daskrig.Output("shade.tif", nodata=0, cog=True), halo=1)
    ```

    Attributes:
        path: As for `out`.
        nodata: The value that marks gaps. By default the source's, if the result still has it.
        compression: Such as `"deflate"`, `"zstd"` or `"none"`. By default, the format's usual one.
        chunks: Their size on all tiled axes, on each of them, on every axis, or by name.
        cog: Write a cloud-optimised GeoTIFF, with overviews.
        attrs: The array's attributes, or a GeoTIFF's tags.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    nodata: float | None = None
    compression: str | None = None
    chunks: int | Sequence[int] | Mapping[str, int] | None = None
    cog: bool = False
    attrs: Mapping[str, Any] | None = None

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def made(choices: Output) -> dict[str, Any]:
    """The choices that aren't left at their defaults."""
    values = {each.name: getattr(choices, each.name) for each in fields(choices)[1:]}
    if not choices.cog:
        del values["cog"]
    return {name: value for name, value in values.items() if value is not None}


def compression_of(choices: Output) -> str | None:
    """Its name, in the spelling that all formats here share."""
    if choices.compression is None:
        return None
    name = str(choices.compression).lower()
    return _SYNONYMS.get(name, name)


def check_choices(
    choices: Output, name: str, honoured: Collection[str], compressions: Collection[str]
) -> None:
    """Refuse what is wrong in itself, or what the format of the output `name` can't do."""
    for choice in made(choices).keys() - {*honoured, "compression"}:
        fix = "Write a .tif of two or three axes" if choice == "cog" else "Write .zarr or .nc"
        raise ConfigError(f"{name} can't have `{choice}`. {fix}, or leave it out.")
    if compression_of(choices) not in (None, "none", *compressions):
        raise ConfigError(
            f"{name} can't have compression={choices.compression!r}. "
            f"Its format takes {', '.join(map(repr, ('none', *compressions)))}."
        )
    if not isinstance(choices.nodata, numbers.Real | None):
        raise ConfigError(f"`nodata` is a number, not {choices.nodata!r}.")
    if choices.cog not in (True, False):
        raise ConfigError(f"`cog` is True or False, not {choices.cog!r}.")
    if not isinstance(choices.attrs, Mapping | None):
        raise ConfigError(f"`attrs` is a dict, not {choices.attrs!r}.")
    for key in choices.attrs or ():
        if not isinstance(key, str) or not key or key.startswith("_") or key in _RESERVED:
            raise ConfigError(
                f"`attrs` can't have the name {key!r}. Names are text, and daskrig itself writes "
                "those that decide the values and the place. For gaps, pass `nodata`."
            )
