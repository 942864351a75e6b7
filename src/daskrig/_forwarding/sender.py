"""Send a worker's output to a driver: ten times a second, and before each task's result."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from daskrig._forwarding import capture

_SECONDS_BETWEEN_POSTS = 0.1


class OutputSender:
    """It lives on the worker's event loop. Only the test from `watch` runs on a task's thread."""

    def __init__(
        self, post: Callable[[list[capture.Entry]], Awaitable[None]], attached: bool, shared: bool
    ) -> None:
        """`shared`: the worker prints to the driver's own terminal."""
        self._post = post
        self._posts = 0
        self._posting = asyncio.Lock()
        self._written = asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self._written.set)
        self.outbox = capture.Outbox(wake, attached, shared)
        self._task = asyncio.create_task(self._keep_sending())

    def watch(self) -> Callable[[], bool]:
        """Return a test, for the task's context, of whether there has been output since now."""
        posts = self._posts

        def has_output() -> bool:
            capture.end_task()
            return self.outbox.has_output or self._posts != posts

        return has_output

    async def send(self) -> None:
        # Wait for a post that is under way too, or a task's result could overtake its output.
        if self.outbox.has_output or self._posting.locked():
            async with self._posting:
                self._posts += 1  # first, since `watch` looks from another thread
                if entries := self.outbox.take():
                    await self._post(entries)

    def close(self) -> None:
        self._task.cancel()
        self.outbox.close()

    async def _keep_sending(self) -> None:
        while True:
            await self._written.wait()
            self._written.clear()
            await self.send()
            await asyncio.sleep(_SECONDS_BETWEEN_POSTS)
