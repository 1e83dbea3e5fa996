"""`setup.sh` with the real pip, on a small project and package indexes in local directories."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow

PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
name = "project"
version = "1"
dependencies = ["paddlepaddle>=3.3.1,<3.4"]
optional-dependencies = {test = ["tester"]}
"""
BACKEND = """
import shutil

def build_editable(directory, *arguments, **keywords):
    shutil.copy("project/project-1-py3-none-any.whl", directory)
    return "project-1-py3-none-any.whl"
"""


def write_wheel(index, name, version, module, *metadata):
    """The wheel's `module` holds the distribution's name and version."""
    stem = f"{name.replace('-', '_')}-{version}"
    (index / name).mkdir(parents=True, exist_ok=True)
    files = {
        f"{module}.py": f"BUILD = '{name} {version}'",
        f"{stem}.dist-info/METADATA": "\n".join(
            ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *metadata]
        ),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        f"{stem}.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(index / name / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    links = (f'<a href="{path.name}"></a>' for path in (index / name).glob("*.whl"))
    (index / name / "index.html").write_text("".join(links))


@pytest.fixture
def checkout(tmp_path):
    """It has a default index, and Paddle's GPU index in `gpu`."""
    shutil.copytree(ROOT / "run_scripts", tmp_path / "run_scripts")
    (tmp_path / "pyproject.toml").write_text(PYPROJECT)
    (tmp_path / "backend.py").write_text(BACKEND)
    write_wheel(tmp_path, "project", "1", "project", "Requires-Dist: paddlepaddle")
    write_wheel(tmp_path / "default", "paddlepaddle", "3.3.1", "paddle")
    write_wheel(tmp_path / "default", "paddlepaddle-gpu", "2.6.2", "paddle")
    write_wheel(tmp_path / "default", "tester", "1", "tester")
    write_wheel(tmp_path / "gpu", "paddlepaddle-gpu", "3.3.1", "paddle", "Requires-Dist: cuda")
    write_wheel(tmp_path / "gpu", "cuda", "1", "cuda")
    return tmp_path


def run_command(checkout, *command, index=None):
    environment = {"PATH": os.environ["PATH"], "PYTHON": sys.executable}
    environment |= {"PIP_INDEX_URL": (checkout / "default").as_uri(), "PIP_CONFIG_FILE": os.devnull}
    environment |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_CACHE_DIR": "1"}
    environment |= {"PADDLE_GPU_INDEX": (checkout / index).as_uri()} if index else {}
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)


def read_build(checkout, modules="project"):
    code = f"import paddle, {modules}; print(paddle.BUILD)"
    process = run_command(checkout, ".venv/bin/python", "-Bc", code)
    return process.stdout.strip() or process.stderr


def test_gpu_build_replaces_the_cpu_build_and_survives_later_installs(checkout):
    run_command(checkout, "run_scripts/setup.sh")
    assert read_build(checkout) == "paddlepaddle 3.3.1"

    process = run_command(checkout, "run_scripts/setup.sh", index="misspelt")
    assert process.returncode == 1
    assert "Set PADDLE_GPU_INDEX" in process.stderr
    assert read_build(checkout) == "paddlepaddle 3.3.1"

    run_command(checkout, "run_scripts/setup.sh", index="gpu")
    assert read_build(checkout, "project, cuda") == "paddlepaddle-gpu 3.3.1"

    run_command(checkout, "run_scripts/setup.sh", "test")
    assert read_build(checkout, "tester") == "paddlepaddle-gpu 3.3.1"

    run_command(checkout, ".venv/bin/pip", "install", "paddlepaddle")
    assert read_build(checkout) == "paddlepaddle 3.3.1"
    run_command(checkout, "run_scripts/setup.sh")
    assert read_build(checkout) == "paddlepaddle-gpu 3.3.1"


def test_gpu_build_installed_by_hand_survives_setup(checkout):
    subprocess.run([sys.executable, "-m", "venv", checkout / ".venv"], check=True)
    index = f"--index-url={(checkout / 'gpu').as_uri()}"
    run_command(checkout, ".venv/bin/pip", "install", index, "paddlepaddle-gpu")
    run_command(checkout, "run_scripts/setup.sh", "test")
    assert read_build(checkout, "project, tester") == "paddlepaddle-gpu 3.3.1"
