"""What a worker does with a tile: read its blocks, call the function, and store the results."""

import contextlib
import functools
import inspect
import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import field, replace
from typing import Any, Literal

import numpy as np

from daskrig._errors import ConfigError
from daskrig._plain_data import PlainData
from daskrig._snapshot.items import pack_result
from daskrig._tiles.axes import Axes
from daskrig._tiles.formats.source import Appearance, check_appearance
from daskrig._tiles.grid import Array, Grid, Reader, Shape, Tile, Window, lengths, widen, within
from daskrig._tiles.labels import pieces
from daskrig._tiles.labels.pieces import Pieces
from daskrig._tiles.metadata.gaps import GapSearch, Seen
from daskrig._tiles.results import Form, Layout, ResultError, Writer, check_results, plain
from daskrig._tiles.worker.boundary import read_beyond
from daskrig._tiles.worker.cache import ChunkCache
from daskrig._tiles.worker.shared_memory import SharedArray, SharedFolder

WORKING_COPIES = 16  # of the block, as float64, that a function may hold at once
LARGEST_THRESHOLD = 31 << 20  # glibc takes no notice of 32 MiB or more

# What the driver sends for each source: the block, why it can't be read, or None to read it here.
Sent = Array | SharedArray | Exception | None
Returns = Literal["arrays", "values", "labels"]
TileBy = Literal["position", "keyword"] | None


class Input(PlainData):
    """How one source is read."""

    shape: Shape
    axes: Shape
    # Pickled apart, so that a worker without the format's library can still take blocks.
    reader: bytes | None
    witness: tuple[str, Appearance] | None
    chunks: Shape | None
    cache_capacity: int

    def blocks(self, read: Reader, grid: Grid) -> Callable[[Tile], Array]:
        """A function that reads a tile's block through `read`, in any order of bytes and axes."""

        def wide(window: Window) -> Window:
            return widen(window, self.axes, self.shape)

        cache = None
        if self.chunks is not None and self.cache_capacity:
            cache = ChunkCache(read, self.shape, self.chunks, self.cache_capacity)

        def block(tile: Tile) -> Array:
            inside = read
            if cache is not None:
                inside = functools.partial(cache, later=list(map(wide, grid.after(tile))))
            return read_beyond(inside, wide(tile.read), self.shape, self.axes, grid.boundary)

        return block


class Unreadable(PlainData):
    """The worker can't read a source, so the driver must."""

    source: int
    reason: str


class Finished(PlainData):
    form: Form
    unwritten: list[Array | SharedArray | None]  # for each result, what the driver must write
    seen: dict[int, Seen]  # for the results whose gaps are to be marked


class Work(PlainData):
    """The function that the dispatcher runs. Each worker has its own copy, with its own caches."""

    fn: Any
    tile_by: TileBy
    returns: Returns
    grid: Grid
    axes: Axes
    extent: Shape  # of the results, on the tiled axes
    inputs: tuple[Input, ...]
    gaps: GapSearch
    shared: SharedFolder
    # What is done with the blocks of an item, which is a tile or one of `trial_windows`.
    task: Callable[["Work", int, list[Array]], Any]
    trial_windows: Sequence[Window] = ()
    writers: tuple[bytes | None, ...] = ()  # for each output, pickled as the readers are
    _readers: dict[int, Callable[[Tile], Array]] = field(default_factory=dict, init=False)
    _writers: dict[int, Writer | None] = field(default_factory=dict, init=False)

    def __call__(self, index: int, sent: Sequence[Sent]) -> Any:
        tile = self.tile(index)
        blocks = []
        for number, given in enumerate(sent):
            block = self._read(number, tile) if given is None else self._receive(given)
            if isinstance(block, Unreadable):
                return block
            blocks.append(block)
        _reuse_freed_memory(sum(block.size for block in blocks) or math.prod(self.grid.block))
        return self.task(self, index, blocks)

    def tile(self, index: int) -> Tile:
        if self.trial_windows:
            return self.window_tile(self.trial_windows[index])
        return self.grid.tile(index)

    def window_tile(self, window: Window) -> Tile:
        """Any window as a tile without a halo."""
        return Tile(next(self.grid.touching(window), 0), window, window, within(window, window))

    def result_tile(self, index: int) -> Tile:
        return self.grid.scaled_tile(self.tile(index), self.extent)

    def store(
        self, tile: Tile, form: Form, results: list[Array | None], original: Array | None = None
    ) -> Finished:
        """Write cropped results, or leave them to the driver. `tile` is in their pixels."""
        finished = Finished(form, [None] * len(results), {})
        for number, (layout, result) in enumerate(zip(form.layouts, results, strict=True)):
            if layout is None or result is None:
                continue
            if self.gaps.covers(number):
                finished.seen[number] = self.gaps.look_at(result, layout.axes, original, tile)
            if not self._write(number, layout, tile, result):
                packed = self.shared.pack(result)
                # The function may use the same buffer again before the batch is sent.
                is_shared = isinstance(packed, SharedArray)
                finished.unwritten[number] = packed if is_shared else np.array(packed)
        return finished

    def call(self, tile: Tile, blocks: list[Array]) -> Any:
        if self.tile_by and self.returns == "values" and self.inputs:
            tile = replace(tile, crop=_as_index(tile.crop, common_axes(self.inputs)))
        if self.tile_by == "keyword":
            return self.fn(*blocks, tile=tile)
        return self.fn(*blocks, tile) if self.tile_by else self.fn(*blocks)

    def uncropped(
        self, tile: Tile, blocks: list[Array], extents: Sequence[Shape] = ()
    ) -> tuple[Form, list[Array | None]]:
        """`extents` are those that the whole result may have, if that isn't settled."""
        value = self.call(tile, blocks)
        block_shape = blocks[0].shape if blocks else lengths(tile.read)

        def checked(extent: Shape) -> tuple[Form, list[Array | None]]:
            wanted = lengths(self.grid.scaled(tile.read, extent))
            return check_results(value, tile, self.axes, wanted, extent, block_shape)

        *others, last = extents or [self.extent]
        for extent in others:
            with contextlib.suppress(ResultError):
                return checked(extent)
        return checked(last)

    def labels(
        self, tile: Tile, blocks: list[Array], extents: Sequence[Shape] = ()
    ) -> tuple[Layout, Array]:
        layout, labels = pieces.only_labels(*self.uncropped(tile, blocks, extents), tile)
        pieces.refuse_reused(labels, layout.axes, self.grid.of_result(layout.extent))
        return layout, labels

    def compute(
        self, tile: Tile, blocks: list[Array], extents: Sequence[Shape] = ()
    ) -> tuple[Form, list[Array | None]]:
        """The results without their halo. For labels, only what no numbering changes."""
        if self.returns == "arrays":
            form, results = self.uncropped(tile, blocks, extents)
        else:
            whole, labels = self.labels(tile, blocks, extents)
            form = Form((whole,), False)
            results = [pieces.outlines(labels)]
        crop = self.grid.scaled_tile(tile, form.extent or self.extent).crop
        return form, [
            None if layout is None or each is None else each[widen(crop, layout.axes, each.shape)]
            for layout, each in zip(form.layouts, results, strict=True)
        ]

    def _receive(self, given: Array | SharedArray | Exception) -> Array:
        if isinstance(given, Exception):
            raise given
        # Copied, because the function may change its block, and then be tried again.
        return self.shared.unpack(given) if isinstance(given, SharedArray) else given.copy()

    def _read(self, number: int, tile: Tile) -> Array | Unreadable:
        if read := self._readers.get(number):
            return plain(read(tile))
        source = self.inputs[number]
        assert source.reader is not None
        try:
            if source.witness is not None:
                check_appearance(*source.witness)
            read = source.blocks(pickle.loads(source.reader), self.grid)
            block = plain(read(tile))
        except MemoryError:
            raise
        except Exception as error:
            # If the fault is the file's, the driver will meet it too, and report it.
            return Unreadable(number, str(error).partition("\n")[0] or type(error).__name__)
        self._readers.setdefault(number, read)
        return block

    def _write(self, number: int, layout: Layout, tile: Tile, result: Array) -> bool:
        pickled = self.writers[number] if number < len(self.writers) else None
        if pickled is None:
            return False
        # Whatever goes wrong, the driver writes the tile instead, or says why it can't.
        try:
            if number not in self._writers:
                self._writers[number] = pickle.loads(pickled)
            write = self._writers[number]
            return write is not None and write(layout, layout.window(tile.write), result)
        except (FileNotFoundError, ValueError):
            return False  # The driver makes an output when the first result shows its dtype.
        except Exception:
            self._writers[number] = None
            return False


def store_arrays(work: Work, index: int, blocks: list[Array]) -> Finished:
    """The usual task."""
    scaled = work.result_tile(index)
    original = work.gaps.original(blocks, lengths(scaled.read))
    return work.store(scaled, *work.compute(work.tile(index), blocks), original)


def pack_value(work: Work, index: int, blocks: list[Array]) -> bytes:
    """The task of `combine`. It pickles now, because the function may use its buffer again."""
    return pack_result(work.call(work.tile(index), blocks))


def cut_labels(work: Work, index: int, blocks: list[Array], careful: bool) -> Pieces:
    """The task of the first pass over labels."""
    layout, labels = work.labels(work.tile(index), blocks)
    wraps = tuple(axis for n, axis in enumerate(layout.axes) if work.grid.wraps(n))
    return pieces.cut_out(labels, layout, work.result_tile(index), wraps, careful)


def store_labels(work: Work, index: int, runs: list[Array], layout: Layout) -> Finished:
    """The task of the second. It gets a tile's runs, and the numbers of its pieces."""
    run_lengths, run_pieces, numbers = runs
    tile = work.result_tile(index)
    labels = np.repeat(numbers.astype(layout.dtype)[run_pieces], run_lengths)
    shape = lengths(layout.window(tile.write))
    return work.store(tile, Form((layout,), False), [labels.reshape(shape)])


def common_axes(inputs: Sequence[Input]) -> Shape:
    """Where every block has the tiled axes, below 0 if that holds only counting from the end."""
    from_start = {each.axes for each in inputs}
    from_end = {tuple(axis - len(each.shape) for axis in each.axes) for each in inputs}
    for positions in (from_start, from_end):
        if len(positions) == 1:
            return positions.pop()
    raise ConfigError(
        "No `tile.crop` fits all the blocks, because the sources have their tiled axes at "
        f"{' and '.join(map(str, sorted(from_start)))}. Transpose them to have those first or last."
    )


def _as_index(window: Window, axes: Shape) -> Window:
    index: list[Any] = [slice(None)] * (max(axes) + 1 if axes[0] >= 0 else -min(axes))
    for axis, part in zip(axes, window, strict=True):
        index[axis] = part
    return tuple(index) if axes[0] >= 0 else (..., *index)  # type: ignore[arg-type]


def _reuse_freed_memory(values: int) -> None:
    """Have the function's temporary arrays take the memory of the last tile's.

    glibc gives freed memory back to the system at once, and faulting it in again can take as long
    as the arithmetic. After it has freed one large allocation, it keeps up to twice that size
    (see M_MMAP_THRESHOLD in mallopt(3)). Elsewhere this does nothing.
    """
    np.empty(min(WORKING_COPIES * 8 * values // 2, LARGEST_THRESHOLD), np.uint8)


def wants_tile(fn: Callable[..., Any], blocks: int) -> TileBy:
    """How to pass the `Tile`, if a parameter named `tile` is left over after the blocks."""
    if isinstance(fn, functools.partial) and "tile" in fn.keywords:
        return None
    try:
        parameters = inspect.signature(fn).parameters
    except (TypeError, ValueError):
        return None
    if "tile" not in parameters:
        return None
    kind = parameters["tile"].kind
    place = list(parameters).index("tile")
    if kind is inspect.Parameter.KEYWORD_ONLY:
        return "keyword"
    if kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD) or place < blocks:
        return None
    if place == blocks:
        return "position"
    return "keyword" if kind is inspect.Parameter.POSITIONAL_OR_KEYWORD else None
