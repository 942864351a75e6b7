"""Messages on a `dedicate`d connection all arrive, however they fall into the socket's reads."""

import asyncio
import os
import random
from contextlib import contextmanager

import pytest
from distributed.comm import connect, listen

from daskrig._backends.embedded.keys import make_key_file
from daskrig._dask import internals
from daskrig._dask.messages import received, send_now
from daskrig._worker.network import security

# Around the sizes of a TLS record, of Tornado's reads, and of a message that is its own frame.
EDGES = (0, 2**14, 2**15, 2**16, 2**17)


def bursts():
    draw = random.Random(0)
    for _ in range(60):
        yield [abs(draw.choice(EDGES) - draw.randrange(80)) for _ in range(draw.randint(1, 5))]


@contextmanager
def held_back(stream):
    """Write all as one piece, so that messages share TLS records."""
    stream._write_buffer._large_buf_threshold = 2**30
    stream._connecting = True
    yield
    stream._connecting = False
    stream.write(b"")


@pytest.mark.parametrize("protocol", ["tcp", "tls"])
def test_bursts_of_any_sizes_come_back_whole_and_in_order(tmp_path, protocol):
    make_key_file(key := tmp_path / "key.pem")
    keys = security(str(key) if protocol == "tls" else None)

    async def echo(comm):
        internals.dedicate(comm)
        async for message in received(comm):
            send_now(comm, message)
        await comm.close()

    async def converse():
        address = f"{protocol}://127.0.0.1:0"
        async with listen(address, echo, **keys.get_listen_args("worker")) as listener:
            comm = await connect(listener.contact_address, **keys.get_connection_args("client"))
            internals.dedicate(comm)
            assert "_try_inline_read" in vars(comm.stream), "Tornado has moved a name"
            answers = received(comm)
            for sizes in bursts():
                burst = list(map(os.urandom, sizes))
                with held_back(comm.stream):
                    for message in burst:
                        send_now(comm, message)
                assert [await anext(answers) for _ in burst] == burst
            await comm.close()
            assert await anext(answers, None) is None

    asyncio.run(asyncio.wait_for(converse(), 30))
