"""A wheel holds the whole package, wherever its source came from."""

import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests import ROOT


def build(kind, source):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    subprocess.run([sys.executable, "-c", code], cwd=source, check=True, capture_output=True)
    return next((source / "dist").iterdir())


@pytest.mark.parametrize("route", ["link_as_text", "sdist"])
def test_the_wheel_is_whole(route, tmp_path):
    source = tmp_path / "source"
    for name in ("mhc_compile", "passes"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    files = [path.relative_to(source).as_posix() for path in source.glob("*/**/*.*")]
    expected = {f"mhc_compile/{name.removeprefix('mhc_compile/')}" for name in files}
    if route == "link_as_text":  # as in a zip archive, or a checkout with core.symlinks=false
        (source / "mhc_compile" / "passes").unlink()
        (source / "mhc_compile" / "passes").write_text("../passes")
    elif route == "sdist":
        with tarfile.open(build("sdist", source)) as archive:
            archive.extractall(tmp_path / "unpacked", filter="data")
        source = next((tmp_path / "unpacked").iterdir())
    with zipfile.ZipFile(build("wheel", source)) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
    assert "mhc_compile/passes/detect.py" in expected
