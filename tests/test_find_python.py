"""`find_python.sh` on a PATH without Python 3.13, with stand-ins for the download tools."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

# Each links this interpreter where the real tool puts the one that it downloads.
INSTALLERS = {
    "micromamba": 'while [ "$1" != --prefix ]; do shift; done; target=$2/bin',
    "uv": 'while [ "$1" != --install-dir ]; do shift; done; target=$2/cpython-$3.9-linux/bin',
}


@pytest.fixture
def run_script(tmp_path):
    shutil.copytree(ROOT / "run_scripts", tmp_path / "run_scripts")
    (tools := tmp_path / "bin").mkdir()
    for name in ("bash", "dirname", "head", "ln", "mkdir"):
        (tools / name).symlink_to(shutil.which(name))

    def run(commands, **variables):
        for name, body in commands.items():
            (tools / name).write_text(f"#!{tools}/bash\n{body}\n")
            (tools / name).chmod(0o755)
        command = [tools / "bash", tmp_path / "run_scripts/find_python.sh"]
        environment = {"PATH": str(tools)} | variables
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("tool", INSTALLERS)
def test_missing_python_is_downloaded_once_into_the_checkout(tool, run_script, tmp_path):
    link = f'mkdir -p "$target"; ln -s {os.path.realpath(sys.executable)} "$target/python3"'
    first = run_script({"micromamba": "exit 1"} | {tool: f"{INSTALLERS[tool]}; {link}"})
    assert first.stdout.startswith(str(tmp_path / ".python"))
    assert f"into {tmp_path / '.python'}, with {tool}" in first.stderr
    second = run_script({tool: "exit 1"})
    assert (second.stdout, second.stderr) == (first.stdout, "")


def test_failed_download_says_how_to_name_a_python(run_script):
    result = run_script({"uv": "exit 1"})
    assert (result.returncode, result.stdout) == (1, "")
    assert "name it in PYTHON" in result.stderr


def test_wrong_python_variable_is_an_error(run_script):
    result = run_script({"python2": "exit 1"}, PYTHON="python2")
    assert result.returncode == 1
    assert "PYTHON=python2 is not Python 3.13" in result.stderr
