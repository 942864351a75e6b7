"""What a result inherits from the sources: the axes that remain, and what belongs to them."""

from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from fractions import Fraction
from typing import Any

from daskrig._errors import ConfigError
from daskrig._plain_data import PlainData
from daskrig._tiles.formats.arrays import NewArray
from daskrig._tiles.formats.data_arrays import data_array_like
from daskrig._tiles.formats.output import Destination
from daskrig._tiles.formats.source import Source, ask_for_decode
from daskrig._tiles.grid import Array, Grid, Shape
from daskrig._tiles.metadata.description import Description, Origins, Place
from daskrig._tiles.metadata.gaps import GapSearch
from daskrig._tiles.metadata.scaling import rescaled
from daskrig._tiles.results import Form, Layout

# For an untiled axis of the source, and each result that isn't None: its axes that grow with it.
Followers = Mapping[int, Sequence[Sequence[int]]]


class Inheritance(PlainData):
    source: Description  # the first source's, with what it lacks taken from the others
    axes: Shape  # its tiled axes
    scale: tuple[Fraction, ...]
    data_array: Any  # xarray's, if results in memory are to be like it
    nodata_from: int  # the source whose nodata that is
    followers: Followers = field(default_factory=dict)

    @classmethod
    def of(
        cls, first: Description, sources: Sequence[Source], axes: Shape, grid: Grid
    ) -> "Inheritance":
        merged = first
        nodata_from = 0
        for number, other in enumerate(sources[1:], 1):
            origins = _origins(Layout(first.shape, first.dtype, axes), other.shape, other.axes, {})
            theirs = other.description.for_result(first.shape, first.dtype, origins)
            if _has_place(theirs) and not _has_place(merged):
                merged = _with_place_of(theirs, merged)
            if merged.nodata is None and theirs.nodata is not None:
                merged = replace(merged, nodata=theirs.nodata)
                nodata_from = number
            if theirs.valid is not None:
                merged = _with_mask_of(theirs, merged)
        return cls(
            merged, axes, grid.scale, sources[0].data_array if sources else None, nodata_from
        )

    def refuse_wrong(self, sources: Sequence[Source], output: str) -> None:
        """Refuse to give an output a description that doesn't fit its pixels."""
        if misplaced := [each.name for each in sources if each.is_misplaced]:
            raise ConfigError(
                f"The control points, RPCs or transform of {misplaced[0]} are those of a whole "
                f"file, and it may have been cut or flipped since, which would put {output} in "
                "the wrong place.\n  Pass the file's path, and do any arithmetic in the function. "
                "Or pass `xarray.DataArray(it.data, dims=it.dims)`, after giving that its own "
                "place with `rio.write_gcps` or `rio.write_transform`."
            )
        if self.scale and self.source.valid is not None:
            raise ask_for_decode("The source", "a mask band, which can't follow `scale`")

    def reaches(self, output: Destination) -> bool:
        """Whether an output gets more than values."""
        return output.is_described or (self.data_array is not None and isinstance(output, NewArray))

    def gap_search(
        self, sources: Sequence[Source], outputs: Sequence[Destination], grid: Grid
    ) -> GapSearch:
        """Only results that will carry a description need their gaps looked for."""
        reached = frozenset(n for n, output in enumerate(outputs) if self.reaches(output))
        return GapSearch(
            reached if outputs or self.data_array is None else None,
            grid.of_result(grid.extent).halo,
            self.source.nodata,
            self.nodata_from,
            sources[self.nodata_from].axes if sources else (),
        )

    def like_source(self, data: Array, result: Description) -> Any:
        """A result in memory as a `DataArray`."""
        scaled = [axis for axis, n in zip(self.axes, self.scale, strict=False) if n != 1]
        return data_array_like(self.data_array, data, result, scaled)

    def for_labels(self) -> "Inheritance":
        """Labels have no gaps and no colours, whatever the source's values meant."""
        storage = replace(self.source.storage, fill_value=None, bands={}, palette=None)
        return replace(self, source=replace(self.source, nodata=None, storage=storage))

    @property
    def has_named_untiled_axes(self) -> bool:
        """Whether it matters which of them remain. A GeoTIFF's bands have nothing to pass on."""
        untiled = set(range(len(self.source.shape))) - set(self.axes)
        return any(
            self.source.dim(n) not in (None, "band") or self.source.coordinate(n) for n in untiled
        )

    def describe(self, form: Form, number: int) -> Description:
        """One of the results. Its `nodata` is still the source's."""
        layout = form.layouts[number]
        assert layout is not None
        position = sum(each is not None for each in form.layouts[:number])
        followers = {axis: results[position] for axis, results in self.followers.items()}
        origins = _origins(layout, self.source.shape, self.axes, followers)
        scales = dict(zip(self.axes, self.scale, strict=False))
        source = rescaled(self.source, scales, dict(zip(self.axes, layout.extent, strict=True)))
        return source.for_result(layout.shape, layout.dtype, origins)


def _origins(
    layout: Layout, shape: Shape, axes: Shape, followers: Mapping[int, Sequence[int]]
) -> Origins:
    """An equal length alone proves nothing: three statistics are not three time steps."""
    found: dict[int, int] = dict(zip(layout.axes, axes, strict=True))
    ours = [axis for axis in range(len(layout.shape)) if axis not in layout.axes]
    theirs = [axis for axis in range(len(shape)) if axis not in axes]
    for axis, grown in followers.items():
        if len(grown) == 1 and grown[0] in ours and layout.shape[grown[0]] == shape[axis]:
            found[grown[0]] = axis
    # Where the function couldn't be asked, only a result of the very same shape keeps its axes.
    if [layout.shape[axis] for axis in ours] == [shape[axis] for axis in theirs]:
        for axis, origin in zip(ours, theirs, strict=True):
            if origin not in followers:
                found.setdefault(axis, origin)
    return [found.get(axis) for axis in range(len(layout.shape))]


def _has_place(array: Description) -> bool:
    place = array.place
    if place is not None and place != Place(place.axes):
        return True
    return bool(array.grid_mapping or any(map(array.coordinate, array.axes_of("x"))))


def _with_place_of(other: Description, array: Description) -> Description:
    dims = [other.dim(axis) or array.dim(axis) for axis in range(len(array.shape))]
    kept = {name: each for name, each in array.coordinates.items() if set(each.dims) <= set(dims)}
    return replace(
        array,
        dims=tuple(dims) if any(dims) else None,
        coordinates={**kept, **other.coordinates},
        grid_mapping=other.grid_mapping,
        place=other.place,
        storage=replace(array.storage, tags=other.storage.tags),
    )


def _with_mask_of(other: Description, array: Description) -> Description:
    ours = array.valid
    theirs = other.valid
    if ours is None or theirs is None:
        return replace(array, valid=ours or theirs, place=array.place or other.place)
    return replace(array, valid=lambda window: ours(window) & theirs(window))
