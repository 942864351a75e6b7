"""Which edits to a script count as a change of its function `fn`."""

import linecache
import runpy
import sys
import textwrap

import pytest

from daskrig import _checkpoint
from daskrig._checkpoint import changes
from daskrig._snapshot.context import CallContext
from daskrig._snapshot.snapshot import Snapshot, Unsendable


def fingerprint(fn):
    try:
        return _checkpoint.fingerprint(Snapshot(fn, CallContext())).parts
    except Unsendable:  # as in a module, whose import makes the lock or the generator again
        return _checkpoint.fingerprint(Snapshot(abs, CallContext()), fn).parts


IMPORTS = "import argparse, collections, dataclasses, enum, functools, logging, threading, typing\n"
IMPORTS += "import numpy as np\n"

# Each «before|after» is one edit. What follows "# lib.py" is a module beside the script.
NOTICED = [
    ("the code of fn changed", "def fn(x): return x «+|-» 1"),
    ("the code of fn changed", "def fn(x): return x + «1|1.0»"),
    ("the code of fn changed", "def fn(x): return [y * «2|3» for y in x]"),
    ("the code of fn changed", "def fn(x): return x in {'a', '«b|c»'}"),
    ("the code of fn changed", "def fn(x): return np.«sin|cos»(x)"),
    ("the code of fn changed", "def fn(x): return f'{x«|!r»}'"),
    ("the code of fn changed", "def fn(«a, b|b, a»): return a - b"),
    ("the code of fn changed", "def fn(x):\n if x:\n  x += 1\n« |» x += 2\n return x"),
    ("the code of <lambda> changed", "fn = [lambda x: 1, lambda x: 2][«0|1»]"),
    ("the global SCALE changed from 2 to 3", "SCALE = «2|3»\ndef fn(x): return x * SCALE"),
    ("the global SCALE changed", "SCALE = «2|3»\ndef fn(x): return [lambda: SCALE for _ in x]"),
    ("the global W changed", "W = np.arange(«3|4»)\ndef fn(x): return W.dot(x)"),
    ("the global P changed", "P = {'dt': «1|2»}\ndef fn(x): return P['dt'] * P.get(x)"),
    ("the global P changed", "P = {'dt': «1|2»}\ndef fn(x):\n P['seed'] = x\n return str(P)"),
    ("the global P changed", "P = {'dt': «1|2»}\ndef fn(k, v):\n P[k] = v\n return str(P)"),
    ("the global P changed", "P = {'dt': «1|2»}\ndef fn(x):\n P.update(x)\n return str(P)"),
    ("the global P changed", "P = {'a': «1|2»}\ndef fn(x):\n if x in P: P[x] = 0\n return P['a']"),
    ("the global S changed", "import struct\nS = struct.Struct('«f|d»')\nfn = lambda: S.size"),
    ("the global B changed", "import io\nB = io.BytesIO(b'«1|2»')\nfn = lambda: B.getvalue()"),
    ("the global f changed", "f = np.«sin|cos»\ndef fn(x): return f(x)"),
    ("the global rng changed", "rng = np.random.default_rng(«1|2»)\nfn = lambda x: rng.random()"),
    ("the global A.dt changed", "A = argparse.Namespace(dt=«1|2»)\ndef fn(x): return A.dt"),
    ("the bound argument dt changed", "fn = functools.partial(lambda x, dt: x, dt=«1|2»)"),
    ("the bound argument dt changed", "fn = functools.partial(lambda dt, x: x, «1|2»)"),
    ("the bound argument 2 changed", "fn = functools.partial(max, 0, «1|2»)"),
    ("the default dt of fn changed", "def fn(x, dt=«1|2»): return x"),
    ("the default dt of fn changed", "def fn(x, *, dt=«1|2»): return x"),
    ("the variable k that", "def make(k): return lambda x: x * k\nfn = make(«1|2»)"),
    (
        "the variable k that",
        "m = lambda k: lambda: k\na, b = m(1), m(«2|3»)\nfn = lambda: a() + b()",
    ),
    ("the code of c changed", "def c(): return «1|2»\ndef b(): return c(), fn()\ndef fn(): b()"),
    ("the code of a changed", "def a(): return «1|2»\nT = {'a': [a]}\ndef fn(x): return T[x]"),
    ("changed", "a, b = (lambda: 1), (lambda: 2)\nT = «a, b|b, a»\ndef fn(x): return T[x]()"),
    ("the code of fn changed", "@functools.cache\ndef fn(x): return «1|2»"),
    ("the code of fn changed", "@np.vectorize\ndef fn(x): return «1|2»"),
    ("the code of fn changed", "@np.errstate(all='ignore')\ndef fn(x): return «1|2»"),
    ("changed", "@functools.partial(np.vectorize, otypes='«f|d»')\ndef fn(x): return x"),
    (
        "the code of _ changed",
        "@functools.singledispatch\ndef fn(x): pass\n@fn.register(int)\ndef _(x): return «1|2»",
    ),
    (
        "the code of wrapper changed",
        "def twice(f):\n @functools.wraps(f)\n def wrapper(x): return f(x) * «2|3»\n"
        " return wrapper\n@twice\ndef fn(x): return x",
    ),
    (
        "the M that the method is bound to changed",
        "class M:\n def run(self): return self.k\nm = M()\nm.k = «1|2»\nfn = m.run",
    ),
    (
        "the callable object changed",
        "class M:\n def __call__(self): pass\nfn = M()\nfn.k, fn.lock = «1|2», threading.Lock()",
    ),
    (
        "the code of B.step changed",
        "class B:\n def step(self): return «1|2»\nclass M(B):\n def __call__(self): self.step()\n"
        "fn = M()",
    ),
    (
        "the code of M.k changed",
        "class M:\n @property\n def k(s): return «1|2»\nfn = lambda: M().k",
    ),
    ("the code of M.__init__ changed", "class M:\n def __init__(s): s.k = «1|2»\nfn = M"),
    ("the attribute M.K changed", "class M:\n K = «1|2»\ndef fn(): return M.K"),
    (
        "the attribute M.K changed",
        "class P(typing.Protocol):\n def run(self): ...\nclass M(P):\n K = «1|2»\nfn = lambda: M()",
    ),
    (
        "the attribute M.P changed",
        "class Dotted(dict):\n __getattr__ = dict.__getitem__\n def __call__(s): pass\n"
        "class M:\n P = Dotted(dt=«1|2»)\nfn = lambda: M.P.dt",
    ),
    ("the class M changed", "@dataclasses.dataclass\nclass M:\n k: int = «1|2»\nfn = lambda: M()"),
    ("M", "class M(typing.NamedTuple):\n k: int = «1|2»\nfn = lambda: M()"),
    ("the class M changed", "class M(enum.Enum):\n A = «1|2»\nfn = lambda: M.A.value"),
    ("the code of g changed", "import lib\nfn = lambda: lib.g()\n# lib.py\ndef g(): return «1|2»"),
    ("the global K changed", "from lib import fn\n# lib.py\nK = «1|2»\ndef fn(): return K"),
    ("the global lib.K changed", "import lib\nfn = lambda: lib.K\n# lib.py\nK = «1|2»"),
    ("the module lib changed", "def fn():\n from lib import K\n# lib.py\nK = «1|2»"),
    ("the module lib changed", "import lib\nfn = lambda x: getattr(lib, x)\n# lib.py\nK = «1|2»"),
    ("the global N changed", "N = 0\ndef fn():\n global N\n N += 1\n return N\n«|fn()»"),
    ("the global L changed", "L = [«1|2»]\ndef fn(x):\n L.append(x)\n return sum(L)"),
    ("is assigned in", "P = {'dt': «1|2»}\ndef fn():\n P['dt'] *= 2\n return P['dt']"),
    ("M.k", "@dataclasses.dataclass\nclass M:\n k: int = 1\nM.k = «2|3»\nfn = lambda: M.k"),
    (
        "inside the global W",
        "import json\nW = dict.fromkeys('«ab|ba»')\nfn = lambda: json.dumps(W)",
    ),
    (
        "the types of the fields",
        "@dataclasses.dataclass\nclass M:\n k: «int|float»\nfn = lambda: dataclasses.fields(M)",
    ),
    ("the members of M", "class M(enum.Enum):\n A = 1\nM.A.k = «1|2»\nfn = lambda: M.A.k"),
    ("fn._k", "def fn(): return fn._k\nfn._k = «1|2»"),
    (
        "the code of B.run changed",
        "class A: pass\nclass B(A):\n def run(): return «1|2»\nfn = lambda: A.__subclasses__()",
    ),
    ("the function changed", "fn = np.«mean|median»"),
]

IGNORED = [
    "«|\n\n# A remark.\nOTHER = 1\n»def fn(x):«|  # Why.\n\n» return x",
    "def fn(x):\n«| 'Now documented.'\n» return None if x else 'text'",
    "def fn(x):\n def inner():\n  '«One|Two».'\n  return x\n return inner",
    "«|\n\n»def fn(x):\n class Local:\n  '«One|Two».'\n  k = 1\n return Local",
    "def fn(x«|: int»)«| -> int»: return x",
    "def fn(x):\n try:«|\n  » return max(x,«|\n» 1)\n except TypeError:«|\n  » pass",
    "«|\n\n»@dataclasses.dataclass(frozen=True)\nclass M:\n '«One|Two».'\n k: int = 1\nfn = M",
    "UNUSED = «1|2»\ndef unused(): return «1|2»\ndef fn(x): return x",
    "A = argparse.Namespace(dt=1, workers=«1|2»)\ndef fn(x): return A.dt",
    "import lib\nfn = lambda: lib.g()\n# lib.py\ndef g(): return 1\ndef h(): return «1|2»",
    "«|import lib\n»def fn():\n import lib\n# lib.py\n«|# A remark.\n»K = 1",
    "log = logging.getLogger('«a|b»')\nlock = threading.Lock()\nfn = lambda: (log, lock)",
    "import sys\nout = sys.«stdout|stderr»\ndef fn(x): print(x, __file__, file=out)",
    "from random import random, gauss\nfn = lambda: (random, gauss)\n«|random()»",
    "from numpy.random import rand\nfn = lambda: rand()\n«|rand()»",
    "C = {}\ndef fn(x):\n if x not in C: C[x] = x\n return C[x]\n«|fn(1)»",
    "C = {}\ndef fn(x):\n try: return C[x]\n except KeyError: C[x] = x\n«|fn(1)»",
    "C = collections.Counter()\ndef fn(x): C[x] += 1\n«|fn(1)»",
    "C = {'calls': 0}\ndef fn(x): C['calls'] += 1\n«|fn(1)»",
    "N = 0\ndef count():\n global N\n N += 1\ndef fn(x): return count()\n«|fn(1)»",
    "def memo(f):\n seen = {}\n def g(x):\n  if x not in seen: seen[x] = f(x)\n  return seen[x]\n"
    " return g\nfn = memo(abs)\n«|fn(1)»",
    "T = dict.fromkeys('«ab|ba»')\ndef fn(x): return T[x], sorted(T), [y for y in x]",
    "M = None\ndef load():\n global M\n if M is None: M = argparse.Namespace(k=1)\n"
    "def fn(x): return load(), M.k\n«|fn(1)»",
    "def make(seen): return lambda x: seen.append(x)\nfn = make([])\n«|fn(1)»",
    "@functools.lru_cache\ndef g(x): return x\ndef fn(x): return g(x)\n«|fn(1)»",
    "@functools.singledispatch\ndef fn(x): return x\n«|fn(1)»",
    "fn = np.vectorize(lambda x: x, otypes='f')\n«|fn(1)»",
    "import cloudpickle as c\n@dataclasses.dataclass\nclass M:\n k: int\nfn = lambda: M(1)\n"
    "«|c.loads(c.dumps(M))»",
    "import copy\nclass M: pass\nfn = lambda: M()\n«|copy.copy(M())»",
    "class M(enum.Flag):\n A = 1\n B = 2\nfn = lambda: M.A\n«|M(3)»",
    "G = (n for n in range(«1|2»))\ndef fn(x): return G, undefined",
]


@pytest.fixture
def differences(tmp_path, monkeypatch):
    def version(text, side, on_disk):
        pieces = [piece.split("»") for piece in text.split("«")]
        text = pieces[0][0] + "".join(edit.split("|")[side] + rest for edit, rest in pieces[1:])
        script, _, lib = textwrap.dedent(text).partition("# lib.py\n")
        folder = tmp_path / f"{side}-{on_disk}"
        folder.mkdir()
        (folder / "script.py").write_text(IMPORTS + script + "\nfound = fingerprint(fn)")
        (folder / "lib.py").write_text(lib)
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder)
            if not on_disk:
                patch.setattr(linecache, "getlines", lambda *_: [])
            try:
                given = {"fingerprint": fingerprint}
                return runpy.run_path(str(folder / "script.py"), given, "__main__")["found"]
            finally:
                sys.modules.pop("lib", None)

    return lambda text, on_disk: changes(version(text, 0, on_disk), version(text, 1, on_disk))


@pytest.mark.parametrize(("expected", "script"), NOTICED)
def test_a_change_is_noticed_and_named(differences, expected, script):
    for on_disk in (True, False):
        assert expected in "\n".join(differences(script, on_disk))


@pytest.mark.parametrize("script", IGNORED)
def test_what_cannot_change_a_result_is_no_change(differences, script):
    for on_disk in (True, False):
        assert differences(script, on_disk) == []


def test_the_hints_count_where_a_librarys_decorator_may_act_on_them(differences):
    script = "@typing.no_type_check\ndef fn(x: «int|float»): return x"
    assert differences(script, True) == ["the decorators of fn changed"]


def test_the_code_that_runs_counts_when_its_file_has_since_been_edited(differences):
    script = """
        def fn(x): return «1|2»
        import pathlib
        path = pathlib.Path(__file__)
        path.write_text(path.read_text().replace("return 1", "return 2"))
    """
    assert differences(script, True) == ["the code of fn changed"]


def test_installed_libraries_are_known_only_by_name(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "installed.py").write_text("K = 1\ndef g(): return K")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    from installed import g

    before = fingerprint(lambda: g())
    sys.modules["installed"].K = 2
    assert changes(before, fingerprint(lambda: g())) == []
    del sys.modules["installed"]


def test_a_mapped_file_counts_by_name_and_place_not_by_contents(tmp_path):
    import numpy as np

    def writer(out):
        return lambda x: out.put(x, 1)

    mapped = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", shape=(4,))
    before = fingerprint(writer(mapped[:2]))
    mapped[:] = 7
    assert changes(before, fingerprint(writer(mapped[:2]))) == []
    assert changes(before, fingerprint(writer(mapped[2:])))


def test_text_that_may_be_secret_is_not_stored():
    password = "correct horse"
    assert "horse" not in str(fingerprint(lambda: password))
