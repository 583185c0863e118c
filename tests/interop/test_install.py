"""Installing the package into new environments, and upgrading it there."""

import os
import shutil
import sys
import textwrap
import zipfile

import pytest
from support.paths import ROOT, SAMPLE_DATA
from support.processes import run_command

pytestmark = pytest.mark.slow

# A command prefix that makes root subject to file permissions, like any other user.
DROP_PRIVILEGES = (
    ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if os.geteuid() == 0
    else []
)


def run_uv(*arguments):
    run_command(sys.executable, "-m", "uv", *arguments)


@pytest.mark.parametrize("install_source", ["wheel", "git"])
def test_read_only_installation_converts_validates_and_reads(tmp_path, install_source):
    environment = tmp_path / "environment"
    run_uv("venv", "--python", sys.executable, environment)
    package = f"git+{ROOT.as_uri()}"
    if install_source == "wheel":
        run_uv("build", "--wheel", "--out-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("recordio_tfrecord-*-py3-none-any.whl")
        assert "recordio/py.typed" in zipfile.ZipFile(package).namelist()
    run_uv("pip", "install", "--link-mode=copy", "--python", environment, package)
    is_home_writable = install_source == "wheel"
    home = tmp_path / "home" if is_home_writable else environment / "no home"

    def run_installed(program, *arguments):
        command = [*DROP_PRIVILEGES, environment / "bin" / program, *arguments]
        variables = {"PATH": os.environ["PATH"], "HOME": str(home)}
        return run_command(*command, cwd=tmp_path, env=variables).stdout

    run_command("chmod", "-R", "a-w", environment)
    try:
        run_installed("recordio", "convert", SAMPLE_DATA / "images", "shards")
        assert "OK: 36" in run_installed("recordio", "validate", "shards")
        output = run_installed("python", ROOT / "examples/read_batches.py", "shards")
        assert "uint8[16, 64, 64, 3]" in output
        assert list(environment.rglob("*.kernel")) == []
        assert any(tmp_path.rglob("*.kernel")) == is_home_writable
    finally:
        run_command("chmod", "-R", "u+w", environment)


def test_upgrade_that_changes_only_a_helper_invalidates_cached_kernels(tmp_path):
    """The old version masks CRCs incorrectly, so its cached kernels would reject valid files."""
    source = tmp_path / "source"
    environment = tmp_path / "environment"
    python = environment / "bin/python"
    read_code = """
        import sys, recordio
        try:
            print(len(recordio.Dataset(sys.argv[1])[:]["i"]))
        except recordio.DataError as error:
            print(error.kind)
    """
    write_code = """
        import sys, recordio
        with recordio.Writer(sys.argv[1]) as writer:
            writer.write_batch({"i": range(7)})
    """

    def run_code(code, path):
        return run_command(python, "-c", textwrap.dedent(code), path, cwd=tmp_path).stdout

    ignore_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "recordio", source / "recordio", ignore=ignore_caches)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    framing_path = source / "recordio/kernels/records/framing.py"
    correct_code = framing_path.read_text()
    assert "0xA282EAD8" in correct_code
    framing_path.write_text(correct_code.replace("0xA282EAD8", "0xA282EAD9"))
    run_uv("venv", "--seed", "--python", sys.executable, environment)
    run_uv("pip", "install", "--link-mode=copy", "--python", environment, source)
    run_code(write_code, "shard")
    assert run_code(read_code, "shard") == "7\n"
    assert any(environment.rglob("*frame_reading*.kernel"))

    framing_path.write_text(correct_code)
    init_path = source / "recordio/__init__.py"
    init_path.write_text(init_path.read_text().replace('__version__ = "', '__version__ = "1'))
    mtimes = {path: path.stat().st_mtime_ns for path in environment.rglob("recordio/**/*.py")}
    run_command(python, "-m", "pip", "install", "--upgrade", "--no-deps", source)
    # A container image or a reproducible build has the same modification times in every version.
    for path, mtime in mtimes.items():
        os.utime(path, ns=(mtime, mtime))
    assert run_code(read_code, ROOT / "tests/golden/v1/plain") == "40\n"
