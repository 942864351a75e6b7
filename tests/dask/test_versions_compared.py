import random
from importlib import metadata

import distributed.versions
import pytest

from daskrig._dask import versions
from daskrig._system.packages import installed_version


def test_comparing_only_distinct_workers_gives_dasks_own_message():
    generator = random.Random(0)

    def node():
        return {"packages": {name: generator.choice("11112") for name in ("dask", "numpy")}}

    for count in range(30):
        given = (node(), {f"w{number}": node() for number in range(count)}, node())
        assert versions._of_distinct_workers(*given) == versions._error_message(*given)


def test_the_quickly_read_version_is_the_one_that_python_reads(tmp_path, monkeypatch):
    records = {
        "a-1.dist-info/METADATA": "Metadata-Version: 2.1\r\nName: a\r\nVersion: 1.0+x\r\n",
        "b-2.dist-info/METADATA": "Name: b\nLicense: Apache\n Version: 9\nVersion: 2\n\nVersion: 3",
        "c-3.dist-info/METADATA": "Name: c\nversion: 3\n\nVersion: 4\n",
        "d.egg-info/PKG-INFO": "Name: d\nVersion: 4\n",
    }
    for name, text in records.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("a", "b", "c", "d", *distributed.versions.required_packages):
        assert installed_version(name) == metadata.version(name)
    with pytest.raises(metadata.PackageNotFoundError):
        installed_version("not-installed")
