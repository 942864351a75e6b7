"""PBS sites with several servers, on a stand-in that follows OpenPBS's `qstat` and server.

A bare number means a job of the default server. A command asks the server after `@`, else the one
in the id. That one follows a job that it has moved only while its tracking table has the job. Its
history lists the job in state M for good, with the destination as its queue.
"""

import re

import pytest

from daskrig import Spec
from daskrig._backends.batch import provider as providers
from daskrig._backends.batch.provider import BatchProvider
from daskrig._backends.batch.watchdog import sweep
from daskrig._backends.supervisor.provider import Submission, TryLater
from daskrig._system import commands


class Servers:
    def __init__(self, route, tracks, count):
        self.route = route  # the servers that the job has been on
        self.tracks = tracks
        self.parts = [f"[{n}]" for n in range(1, count + 1)] if count > 1 else [""]
        self.states = dict.fromkeys(self.parts, "Q")
        self.name = ""
        self.is_down = False

    def run(self, command, *_):
        program, *words = command
        if program == "qsub":
            self.name = words[words.index("-N") + 1]
            array = "[]" * (len(self.parts) > 1)
            return commands.Reply(program, 0, f"7{array}.{self.route[0]}\n", "")
        output = errors = ""
        for id in (word for word in words if word[0].isdigit()):
            part, first, at = re.fullmatch(r"7(\[\d*\])?(?:\.(\w+))?(?:@(\w+))?", id).groups("")
            assert (first or "home") == self.route[0], f"{id} is somebody else's job"
            server = at or self.route[0]
            if server != self.route[-1] and "-x" in words:
                to = self.route[self.route.index(server) + 1]
                output += self._block(part, "M") + f"    queue = work@{to}\n\n"
            elif server != self.route[-1] and not (self.tracks and not at):
                errors += f"{program}: Unknown Job Id {id}\n"
            elif self.is_down:
                return commands.Reply(program, 1, "", "qstat: cannot connect to server")
            elif program == "qdel":
                self.states[part] = "F"
            elif "-x" not in words and set(self.states.values()) == {"F"}:
                errors += f"qstat: {id} Job has finished, use -x or -H\n"
            else:
                output += self._block("[]", "B") * bool(part)
                output += "".join(self._block(*pair) for pair in self.states.items())
        return commands.Reply(program, 153 if errors else 0, output, errors)

    def _block(self, part, state):
        fields = f"    Job_Name = {self.name}\n    job_state = {state}\n    Exit_status = 3\n"
        return f"Job Id: 7{part}.{self.route[0]}.example.org\n{fields}"


@pytest.fixture(params=[1, 2], ids=["one job", "array"])
def count(request):
    return request.param


@pytest.fixture(
    params=[
        (["casper"], True),
        (["home", "far"], True),
        (["home", "far"], False),
        (["casper", "near", "far"], False),
    ],
    ids=str,
)
def site(request, count, monkeypatch, tmp_path):
    servers = Servers(*request.param, count)
    monkeypatch.setattr(commands, "run", servers.run)
    monkeypatch.setattr("shutil.which", lambda program, path: program)
    monkeypatch.setattr(providers, "UNLISTED_SECONDS", 0)
    monkeypatch.setattr(providers, "MISSING_SECONDS", 0)
    provider = BatchProvider(Spec.load("pbs"), tmp_path, print)
    ids = list(provider.submit(Submission("j1", count, 2**30)).values())
    yield servers, provider, ids
    servers.states = dict.fromkeys(servers.states, "F")
    provider.close()


def test_a_job_is_followed_to_its_end_on_whichever_server_has_it(site):
    servers, provider, ids = site
    for letter, state in ("Q", "pending"), ("R", "running"), ("F", "failed"):
        servers.states = dict.fromkeys(servers.states, letter)
        assert [(job.id, job.state) for job in provider.poll(ids)] == [(id, state) for id in ids]


def test_a_silent_server_is_no_news_of_its_jobs(site):
    servers, provider, ids = site
    servers.is_down = True
    with pytest.raises(TryLater):
        provider.poll(ids)
    servers.is_down = False


@pytest.mark.parametrize("by", ["the driver", "daskrig clean"])
def test_a_job_is_cancelled_on_whichever_server_has_it(site, tmp_path, by):
    servers, provider, ids = site
    if by == "the driver":
        provider.cancel(ids)
    else:
        assert sweep(tmp_path) == ids
    assert set(servers.states.values()) == {"F"}
