"""The outputs of one call, from the first check to the last rename."""

import contextlib
import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from daskrig._errors import ConfigError, DaskrigError
from daskrig._events import Notice
from daskrig._tiles.assembly.inheritance import Followers, Inheritance
from daskrig._tiles.formats.arrays import NewArray
from daskrig._tiles.formats.output import Destination, FileOutput
from daskrig._tiles.grid import Array, Grid, Tile, Window, indices_of, lengths
from daskrig._tiles.metadata.description import Description
from daskrig._tiles.metadata.gaps import Seen, can_hold, choose_nodata
from daskrig._tiles.paths import public
from daskrig._tiles.results import Form, Layout, Writer, disagreement
from daskrig._tiles.worker.shared_memory import SharedFolder
from daskrig._tiles.worker.work import Finished
from daskrig._units import count_text, size_text

SLOW_TO_ASSEMBLE = 512 << 20


class Assembly:
    """Takes finished tiles. `resume.ResumableAssembly` adds the checkpoint."""

    is_durable = False  # whether what is written has to outlast a power cut

    def __init__(
        self,
        outputs: Sequence[Destination],
        grid: Grid,
        kept: Array,
        inheritance: Inheritance,
        overwrite: bool,
        emit: Callable[[Notice], None],
        shared: SharedFolder,
    ) -> None:
        self.outputs = list(outputs)  # If there are none, the first result says how many.
        self.inheritance = inheritance
        self.form: Form | None = None
        self._is_counted = bool(outputs)
        self._files = {n: each for n, each in enumerate(outputs) if isinstance(each, FileOutput)}
        self._grid = grid
        self._kept = kept
        self._emit = emit
        self._shared = shared
        self._token = secrets.token_hex(16)
        self._seen: defaultdict[int, Seen] = defaultdict(lambda: Seen(0))
        self._replaceable = set(self._files) if overwrite else set()
        self._placed: set[int] = set()  # the outputs that an earlier call put at their paths
        self._is_blank = True  # No earlier call has written to the outputs.
        for output in self._files.values():
            output.is_durable = self.is_durable

    def open(self) -> Sequence[int]:
        """Claim the outputs, and list the tiles that are still to do."""
        for output in self._files.values():
            output.stage.claim()
        left = self._take_up()
        self._use_stages()
        return left

    def _take_up(self) -> Sequence[int]:
        self._refuse_existing()
        return indices_of(self._kept)

    def start_over(self) -> Sequence[int]:
        """Drop what an earlier call wrote, and list the tiles that are then to do."""
        return indices_of(self._kept)

    @property
    def scratch_folder(self) -> str | None:
        """A folder on an output's disk, which is likelier to have room than /tmp."""
        files = self._files.values()
        return next((each.stage.folder for each in files if not each.location.is_url), None)

    def use_followers(self, followers: Followers) -> None:
        self.inheritance = replace(self.inheritance, followers=followers)

    def writers(self, local: bool) -> list[Writer | None]:
        """A checkpoint has to hold what goes to no path, so then the driver must see that."""
        grid = self._grid.of_result(self._grid.result_extents()[0])
        return [
            None if self.is_durable and n not in self._files else output.writer(grid, local)
            for n, output in enumerate(self.outputs)
        ]

    def check(self, form: Form) -> None:
        """Refuse results that the outputs can't hold."""
        if self._is_counted and len(form.layouts) != len(self.outputs):
            raise ConfigError(
                f"The function returns {count_text(len(form.layouts), 'result')}, but `out` has "
                f"{count_text(len(self.outputs), 'place')}. Give `out` a tuple with one for each; "
                "a None there returns that result in memory."
            )
        for number, (output, layout) in enumerate(zip(self.outputs, form.layouts, strict=False)):
            if layout and number not in self._placed:
                output.check(layout, self._describe(number, form))

    def start(self, form: Form) -> None:
        if not self._is_counted:
            self.outputs = [NewArray() for _ in form.layouts]
        self.check(form)
        self.form = form
        for number, output, layout in self._results():
            if number not in self._placed:
                with self._writing(output):
                    grid = self._grid.of_result(layout.extent)
                    output.start(layout, grid, self._describe(number))

    def take(self, index: int, finished: Finished) -> None:
        try:
            self._take(self._grid.tile(index), finished)
        finally:
            for packed in finished.unwritten:
                self._shared.recycle(packed)

    def _take(self, tile: Tile, finished: Finished) -> dict[int, Array]:
        """Write what the worker hasn't, and return that."""
        if self.form is None:
            self.start(finished.form)
        elif finished.form != self.form:
            raise disagreement(tile, finished.form, self.form)
        written = {}
        for number, output, layout in self._results():
            if (packed := finished.unwritten[number]) is None:
                continue
            window = self._window(layout, tile.write)
            target = output.holder[window] if isinstance(output, NewArray) else None
            written[number] = self._shared.unpack(packed, target)
            if written[number] is not target:
                with self._writing(output):
                    output.write(window, written[number])
        for number, seen in finished.seen.items():
            self._seen[number] |= seen
        return written

    def publish(self) -> None:
        assert self.form is not None
        self._refuse_existing()
        for number, layout in enumerate(self.form.layouts):
            output = self.outputs[number]
            if layout is not None:
                with self._writing(output):
                    self._finish(number, output, layout)
            elif not isinstance(output, NewArray):
                self._emit(Notice(f"Result {number} is None, so {output.name} was not written."))

    def returned(self, out: Any) -> Any:
        """What the call returns: `out`, with new arrays in place of its Nones."""
        assert self.form is not None
        if self._is_counted and not any(isinstance(each, NewArray) for each in self.outputs):
            return out
        values = []
        for number, output in enumerate(self.outputs):
            if not isinstance(output, NewArray):
                values.append(out[number])
            elif output.holder is None or self.inheritance.data_array is None:
                values.append(output.holder)
            else:
                values.append(self.inheritance.like_source(output.holder, self._final(number)))
        return tuple(values) if self.form.is_tuple or self._is_counted else values[0]

    def close(self) -> None:
        for output in self._files.values():
            output.stage.release(keep=False)

    def _finish(self, number: int, output: Destination, layout: Layout) -> None:
        self._mark_gaps(number, output, layout)
        self._fill_skipped(number, output, layout)
        if isinstance(output, FileOutput):
            self._publish_file(number, output, layout)
        else:
            output.flush()

    def _publish_file(self, number: int, output: FileOutput, layout: Layout) -> None:
        if (size := output.bytes_to_publish(layout)) > SLOW_TO_ASSEMBLE:
            self._emit(Notice(f"Assembling {output.name}: {size_text(size)} to write.", "info"))
        if lost := output.publish(layout, self._final(number)):
            self._emit(Notice(f"{output.name} has no room for the source's {lost}.", "info"))
        output.tidy()

    def _describe(self, number: int, form: Form | None = None) -> Description:
        """A result's description. Its nodata is the caller's, or else still the source's."""
        form = form or self.form
        assert form is not None
        result = self.inheritance.describe(form, number)
        chosen = self.outputs[number].choices.nodata
        return result if chosen is None else replace(result, nodata=chosen)

    def _final(self, number: int) -> Description:
        """The same once every tile is in."""
        result = self._describe(number)
        is_chosen = self.outputs[number].choices.nodata is not None
        return result if is_chosen else replace(result, nodata=self._gap(number, result.dtype))

    def _gap(self, number: int, dtype: np.dtype[Any]) -> Any:
        """The value that marks gaps in what the function returned."""
        source = self.inheritance.source
        return choose_nodata(source.nodata, source.dtype, dtype, self._seen[number])

    def _mark_gaps(self, number: int, output: Destination, layout: Layout) -> None:
        """Give the gaps the nodata that the caller chose. Only now is it known which they are."""
        chosen = output.choices.nodata
        if chosen is None or not isinstance(output, FileOutput):
            return
        seen = self._seen[number]
        old = self._gap(number, layout.dtype) if Seen.NODATA in seen else None
        if old in (None, chosen) and (Seen.NAN not in seen or math.isnan(chosen)):
            return
        for window in self._windows(layout, self._kept):
            data = output.read(window)
            if (is_gap := (data != data) | (data == old)).any():
                data[is_gap] = chosen
                output.write(window, data)

    def _fill_skipped(self, number: int, output: Destination, layout: Layout) -> None:
        if self._kept.all():
            return
        nodata = self._final(number).nodata if self.inheritance.reaches(output) else output.nodata
        value = np.zeros((), layout.dtype)
        if can_hold(layout.dtype, nodata):
            value[...] = nodata
        if not (self._is_blank and output.is_filled_with(value)):
            for window in self._windows(layout, ~self._kept):
                output.write(window, np.full(lengths(window), value))

    def _window(self, layout: Layout, window: Window) -> Window:
        return layout.window(self._grid.scaled(window, layout.extent))

    def _windows(self, layout: Layout, chosen: Array) -> Iterator[Window]:
        """Where the chosen tiles lie in a result, apart from those that give no pixel."""
        tiles = map(self._grid.tile, indices_of(chosen))
        windows = (self._window(layout, tile.write) for tile in tiles)
        return (window for window in windows if all(lengths(window)))

    def _results(self) -> list[tuple[int, Destination, Layout]]:
        layouts = self.form.layouts if self.form else ()
        return [(n, self.outputs[n], layout) for n, layout in enumerate(layouts) if layout]

    def _use_stages(self) -> None:
        for output in self._files.values():
            output.stage.token = self._token
            output.stage.remove_others()

    def _refuse_existing(self) -> None:
        for number, output in self._files.items():
            if output.exists() and number not in self._replaceable:
                raise ConfigError(
                    f"{output.name} already exists. Pass overwrite=True to replace it once the "
                    "new result is complete, or choose another path."
                )

    @contextlib.contextmanager
    def _writing(self, output: Destination) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            again = "run again: the checkpoint keeps the finished tiles"
            raise DaskrigError(
                public(f"Can't write {output.name}: {error.__cause__ or error}\n")
                + "  Check that there is room on its disk and in your quota, "
                + f"then {again if self.is_durable else 'retry'}."
            ) from error
