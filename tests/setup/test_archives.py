import os
import zipfile

from daskrig._setup import archives


def test_a_wheels_modules_programs_and_windows_paths_land_where_they_belong(tmp_path):
    program = zipfile.ZipInfo("bin/tool")
    program.external_attr = 0o755 << 16
    with zipfile.ZipFile(tmp_path / "a.whl", "w") as archive:
        for name in ("a-1.data/purelib/", "a-1.data/purelib/a.py", "b\\", "b\\c.py", program):
            archive.writestr(name, "")
    archives.unpack(tmp_path / "a.whl", folder := tmp_path / "out")
    found = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    assert found == {"a.py", "b/c.py", "bin/tool"}
    assert [name for name in found if os.access(folder / name, os.X_OK)] == ["bin/tool"]
