"""The outputs of one call, from the first check to the last rename."""

import contextlib
import dataclasses
import hashlib
import math
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from daskrig._errors import ConfigError, DaskrigError
from daskrig._tiles.choices import made
from daskrig._tiles.description import Array, Description
from daskrig._tiles.formats.arrays import NewArray
from daskrig._tiles.gaps import Seen, can_hold, choose_nodata
from daskrig._tiles.grid import Grid, Shape, Tile, Window, indices_of, lengths, whole
from daskrig._tiles.inheritance import Followers, Inheritance
from daskrig._tiles.output import Destination, FileOutput, Writer
from daskrig._tiles.paths import public
from daskrig._tiles.results import Form, Layout, disagreement
from daskrig._tiles.shared_memory import discard, unpack
from daskrig._tiles.work import Finished
from daskrig._units import count_text, size_text

if TYPE_CHECKING:
    from daskrig._tiles.resume import Recorder, Resume, State

SLOW_TO_ASSEMBLE = 512 << 20


class Assembly:
    """Takes finished tiles. With a checkpoint, it also takes up what an earlier call left.

    Only data bound for a path stays on its stage. All other data is kept in the checkpoint
    itself, because a script that runs again makes its arrays and opens its files afresh.
    """

    def __init__(
        self,
        outputs: Sequence[Destination] | None,
        grid: Grid,
        kept: Array,
        inheritance: Inheritance,
        overwrite: bool,
        resume: "Resume | None",
        notify: Callable[[str], None],
        inform: Callable[[str], None],
    ) -> None:
        self.outputs = list(outputs or [])
        self.form: Form | None = None
        self.is_labelled = False  # results in memory become xarray's, which can mark gaps
        self._counted = outputs is not None
        self._files = {n: o for n, o in enumerate(self.outputs) if isinstance(o, FileOutput)}
        self._grid = grid
        self._kept = kept
        self._has_pieces = False
        self._is_blank = True  # No earlier call has written to the outputs.
        self._inheritance = inheritance
        self._seen: dict[int, Seen] = {}
        self._resume = resume
        self._notify = notify
        self._inform = inform
        self._token = secrets.token_hex(16)
        self._states: dict[int, State] = {}
        self._replaceable = set(self._files) if overwrite else set()
        self._recorder: Recorder | None = None

    def open(self, has_pieces: bool = False) -> Sequence[int]:
        """Claim the outputs, and list the tiles that are still to do.

        `has_pieces` says that the checkpoint holds labelled pieces, which outlast any output.
        """
        self._has_pieces = has_pieces
        for output in self._files.values():
            output.stage.claim()
        left = self._take_up(self._resume) if self._resume else None
        self._refuse_existing()
        if left is None and self._resume is not None:
            (self._resume.drop_plan if has_pieces else self._resume.forget)()
        self._use_stages()
        if self._resume is not None:
            self._recorder = self._resume.recorder(self._flush_files)
        self._is_blank = left is None
        return indices_of(self._kept) if left is None else left

    def start_over(self) -> Sequence[int]:
        """Drop what an earlier call wrote, and list the tiles that are then to do."""
        assert self._resume is not None
        self._resume.drop_plan()
        self._reset()
        self._use_stages()
        return indices_of(self._kept)

    @property
    def is_resumed(self) -> bool:
        """Until the first tile comes in, only a checkpoint can tell the results' form."""
        return self.form is not None

    @property
    def needs_followers(self) -> bool:
        return self._inheritance.has_named_untiled_axes

    @property
    def scratch_folder(self) -> str | None:
        """A folder on an output's disk, which is likelier to have room than /tmp."""
        files = self._files.values()
        return next((each.stage.folder for each in files if not each.location.is_url), None)

    def wanted(self, extent: Shape | None) -> Array:
        """The tiles that `where` keeps, without those that give no pixel of a scaled result."""
        wanted = np.zeros_like(self._kept)
        counts = self._grid.of_result(extent).counts if extent else wanted.shape
        wanted[whole(counts)] = self._kept[whole(counts)]
        return wanted

    def use_followers(self, followers: Followers) -> None:
        self._inheritance = dataclasses.replace(self._inheritance, followers=followers)
        if self._resume is not None:
            self._resume.note_followers(followers)

    def description(self, number: int) -> Description:
        """A result's, once every tile is in."""
        result = self._describe(number)
        chosen = self.outputs[number].choices.nodata
        return dataclasses.replace(result, nodata=self._gap(number) if chosen is None else chosen)

    def writers(self, local: bool) -> list[Writer | None]:
        durable = self._resume is not None
        grid = self._grid.of_result(self._grid.result_extents()[0])
        return [
            None if durable and n not in self._files else output.writer(grid, local, durable)
            for n, output in enumerate(self.outputs)
        ]

    def check(self, form: Form) -> None:
        """Refuse results that the outputs can't hold."""
        if self._counted and len(form.layouts) != len(self.outputs):
            raise ConfigError(
                f"The function returns {count_text(len(form.layouts), 'result')}, but `out` has "
                f"{count_text(len(self.outputs), 'place')}. Give `out` a tuple with one for each; "
                "a None there returns that result in memory."
            )
        for number, (output, layout) in enumerate(zip(self.outputs, form.layouts, strict=False)):
            if layout and not self._is_placed(number):
                output.check(layout, self._describe(number, form))

    def start(self, form: Form) -> None:
        if not self._counted:
            self.outputs = [NewArray() for _ in form.layouts]
        self.check(form)
        self.form = form
        for number, output, layout in self._results():
            if not self._is_placed(number):
                with self._writing(output):
                    grid = self._grid.of_result(layout.extent)
                    output.start(layout, grid, self._describe(number))
        if self._resume is not None:
            self._resume.begin(self._token, self._paths(len(self.outputs)), form)

    def start_labels(self, form: Form, count: int) -> None:
        for output in self.outputs:
            dtype = getattr(output, "dtype", None)
            if dtype is not None and not can_hold(dtype, count):
                raise ConfigError(
                    f"There are {count:,} objects, and {output.name} holds {dtype}. "
                    "Give it a wider dtype."
                )
            if output.nodata is not None and 1 <= output.nodata <= count:
                raise ConfigError(
                    f"There are {count:,} objects, so the nodata of {output.name}, "
                    f"{output.nodata}, would hide one. Use 0, or a negative number."
                )
        if self.form is None:
            self.start(form)
        self._note_choice()

    def take(self, index: int, finished: Finished) -> None:
        try:
            self._take(self._grid.tile(index), finished)
        finally:
            for packed in finished.unwritten:
                discard(packed)

    def _take(self, tile: Tile, finished: Finished) -> None:
        if self.form is None:
            self.start(finished.form)
        elif finished.form != self.form:
            raise disagreement(tile, finished.form, self.form)
        kept = []
        for number, output, layout in self._results():
            if (packed := finished.unwritten[number]) is not None:
                window = self._window(layout, tile.write)
                place = output.holder[window] if isinstance(output, NewArray) else None
                data = unpack(packed, place)
                if data is not place:
                    with self._writing(output):
                        output.write(window, data)
                if number not in self._files:
                    kept.append(data)
        for number, seen in finished.seen.items():
            self._note_seen(number, seen)
        if self._resume is not None and self._recorder is not None:
            self._recorder.add(*self._resume.record(tile.index, kept))

    def publish(self) -> None:
        if self._recorder is not None:
            self._recorder.save()
        self._refuse_existing()
        self._note_choice()
        assert self.form is not None
        for number, layout in enumerate(self.form.layouts):
            output = self.outputs[number]
            if layout is None:
                if not isinstance(output, NewArray):
                    self._notify(f"Result {number} is None, so {output.name} was not written.")
                continue
            with self._writing(output):
                if not self._is_placed(number):
                    self._mark_gaps(number, output, layout)
                    self._fill_skipped(number, output, layout)
                if isinstance(output, FileOutput):
                    self._publish(number, output, layout)
                else:
                    output.flush()

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
        resumable = self._resume is not None and self._resume.plan is not None
        for number, output in self._files.items():
            output.stage.release(keep=resumable and self._states.get(number) != "published")

    def _is_placed(self, number: int) -> bool:
        return self._states.get(number) in ("moved", "published")

    def _choice(self) -> bytes:
        """Which tiles are computed, and whether as labels. Empty for a plain call."""
        choice = b"labels" if self._has_pieces else b""
        if not self._kept.all():
            choice += hashlib.sha256(repr(self._grid.size).encode() + self._kept.tobytes()).digest()
        return choice

    def _note_choice(self) -> None:
        if self._resume is not None and self._files and self._resume.choice() != self._choice():
            self._resume.note_choice(self._choice())

    def _use_stages(self) -> None:
        for output in self._files.values():
            output.stage.use(self._token)
            output.stage.remove_others()

    def _reset(self) -> None:
        self._token = secrets.token_hex(16)
        self._states = {}
        self._seen = {}
        self.form = None

    def _window(self, layout: Layout, window: Window) -> Window:
        return layout.window(self._grid.scaled(window, layout.extent))

    def _describe(self, number: int, form: Form | None = None) -> Description:
        form = form or self.form
        assert form is not None
        result = self._inheritance.describe(form, number)
        chosen = self.outputs[number].choices.nodata if self._counted else None
        return result if chosen is None else dataclasses.replace(result, nodata=chosen)

    def _gap(self, number: int) -> Any:
        """The value that marks gaps in what the function returned."""
        source = self._inheritance.source
        seen = self._seen.get(number, Seen(0))
        return choose_nodata(source.nodata, source.dtype, self._describe(number).dtype, seen)

    def _mark_gaps(self, number: int, output: Destination, layout: Layout) -> None:
        """Give the gaps the nodata that the caller chose. Only now is it known which they are."""
        chosen = output.choices.nodata
        if chosen is None or not isinstance(output, FileOutput):
            return
        seen = self._seen.get(number, Seen(0))
        old = self._gap(number) if Seen.NODATA in seen else None
        if old in (None, chosen) and (Seen.NAN not in seen or math.isnan(chosen)):
            return
        for index in indices_of(self._kept):
            window = self._window(layout, self._grid.tile(index).write)
            data = output.read(window)
            if (is_gap := (data != data) | (data == old)).any():
                data[is_gap] = chosen
                output.write(window, data)

    def _fill_skipped(self, number: int, output: Destination, layout: Layout) -> None:
        if self._kept.all():
            return
        is_described = output.is_described or (self.is_labelled and isinstance(output, NewArray))
        nodata = self.description(number).nodata if is_described else output.nodata
        value = np.zeros((), layout.dtype)
        if can_hold(layout.dtype, nodata):
            value[...] = nodata
        if self._is_blank and output.is_filled_with(value):
            return
        for index in indices_of(~self._kept):
            window = self._window(layout, self._grid.tile(index).write)
            if all(lengths(window)):
                output.write(window, np.full(lengths(window), value))

    def _note_seen(self, number: int, seen: Seen) -> None:
        known = self._seen.get(number, Seen(0))
        self._seen[number] = known | seen
        if self._resume is not None and self._recorder is not None:
            # Before the tile's own record, so that no kill keeps the tile and loses this.
            for flag in seen & ~known:
                key = self._resume.seen_key(number, self._inheritance.source.nodata, flag)
                self._recorder.add(key, b"")

    def _publish(self, number: int, output: FileOutput, layout: Layout) -> None:
        if not self._is_placed(number):
            size = math.prod(layout.shape) * layout.dtype.itemsize
            is_copied = output.location.format == "hdf5" and os.path.exists(output.location.path)
            copied = os.path.getsize(output.location.path) if is_copied else 0
            if size + copied > SLOW_TO_ASSEMBLE and not output.stage.is_renamed:
                self._inform(f"Assembling {output.name}: {size_text(size + copied)} to write.")
            if self._resume is not None:
                self._resume.note_publishing(number)
            durable = self._resume is not None
            if lost := output.publish(layout, self.description(number), durable):
                self._inform(f"{output.name} has no room for the source's {lost}.")
        if self._states.get(number) != "published":
            output.tidy()
            if self._resume is not None:
                self._resume.note_published(number, output, self._describe(number))
        self._states[number] = "published"

    def _take_up(self, resume: "Resume") -> list[int] | None:
        """Restore what can be used, and list what is left. None: start from nothing."""
        plan = resume.plan
        if plan is None:
            return None
        count = len(self.outputs) if self._counted else len(plan.paths)
        if (plan.extent, plan.paths) != (self._grid.extent, self._paths(count)):
            self._start_again("they belong to another array, or went to other outputs")
            return None
        states = {}
        for number, output in self._files.items():
            output.stage.use(plan.token)
            if (layout := plan.form.layouts[number]) is not None:
                states[number] = resume.state(number, output, layout)
        self._replaceable |= {n for n, state in states.items() if state not in ("staged", "lost")}
        if lost := [self._files[n].name for n, state in states.items() if state == "lost"]:
            self._refuse_existing()
            self._start_again(f"what was written for {lost[0]} has been removed or changed")
            return None
        self._refuse_existing()
        choice = resume.choice()
        is_settled = choice is not None or set(states.values()) - {"staged"}
        if is_settled and (choice or b"") != self._choice():
            self._start_again("they were put together for another `where` or `labels`")
            return None
        inheritance = self._inheritance
        self._inheritance = dataclasses.replace(inheritance, followers=resume.followers())
        if any(resume.is_outdated(n, self._describe(n, plan.form)) for n in states):
            self._start_again("the source's place, coordinates or nodata have changed")
            self._inheritance = inheritance
            return None
        self._seen = {n: resume.seen(n, inheritance.source.nodata) for n in range(count)}
        self._token = plan.token
        self._states = states
        self.start(plan.form)
        wanted = self.wanted(plan.form.extent).ravel()
        left = [index for index in resume.restore(self._replay) if wanted[index]]
        if left and any(map(self._is_placed, states)):
            self._start_again("some are missing, and the rest are no longer staged")
            self._reset()
            return None
        return left

    def _start_again(self, reason: str) -> None:
        assert self._resume is not None
        self._notify(
            f"The tiles in the checkpoint {self._resume.checkpoint.folder} can't be used: "
            f"{reason}. All of them will be {'written' if self._has_pieces else 'computed'} again."
        )

    def _replay(self, window: Window, arrays: list[Array]) -> None:
        held = [each for each in self._results() if each[0] not in self._files]
        for (_, output, layout), data in zip(held, arrays, strict=True):
            with self._writing(output):
                output.write(self._window(layout, window), data)

    def _refuse_existing(self) -> None:
        for number, output in self._files.items():
            if output.exists() and number not in self._replaceable:
                raise ConfigError(
                    f"{output.name} already exists. Pass overwrite=True to replace it once the "
                    "new result is complete, or choose another path."
                )

    def _flush_files(self) -> None:
        for output in self._files.values():
            with self._writing(output):
                output.flush()

    def _paths(self, count: int) -> tuple[str | None, ...]:
        """The outputs' names without their folders, so that a project can be moved."""
        names = {n: public(file.stage.folder.rpartition("/")[2]) for n, file in self._files.items()}
        for number, file in self._files.items():
            if choices := made(file.choices):
                names[number] += f" {choices}"
        return tuple(names.get(number) for number in range(count))

    def _results(self) -> list[tuple[int, Destination, Layout]]:
        layouts = self.form.layouts if self.form else ()
        return [(n, self.outputs[n], layout) for n, layout in enumerate(layouts) if layout]

    @contextlib.contextmanager
    def _writing(self, output: Destination) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            then = "run again: the checkpoint keeps the finished tiles" if self._resume else "retry"
            raise DaskrigError(
                public(f"Can't write {output.name}: {error.__cause__ or error}\n")
                + f"  Check that there is room on its disk and in your quota, then {then}."
            ) from error
