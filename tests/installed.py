"""kvgrove as a user gets it, outside the checkout. Run by `make test-install`: pip needs its index.

Each environment borrows the dependencies that kvgrove declares from this one, and no others.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement

import kvgrove
from tests.test_docs import ROOT, examples

PIP = (sys.executable, "-m", "pip")
VARIABLES = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "TRITON_INTERPRET")}


class Environment:
    def __init__(self, folder, source, extras=(), without=()):
        self.folder = folder
        venv.create(folder, symlinks=True)
        install = [*PIP, "--python", folder / "bin/python", "install", "--no-deps", source]
        subprocess.run(install, check=True, cwd=folder, env=VARIABLES)
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        (installed,) = metadata.distributions(name="kvgrove", path=[str(self.site)])
        self._borrow(installed, extras, set(without))

    def _borrow(self, needy, extras, seen):
        for need in map(Requirement, needy.requires or ()):
            applies = (not need.marker or need.marker.evaluate({"extra": e}) for e in ("", *extras))
            if not any(applies) or str(need) in seen or need.name in seen:
                continue
            seen.add(str(need))
            found = metadata.distribution(need.name)
            assert need.specifier.contains(found.version, prereleases=True), need
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (self.site / top).exists():
                    (self.site / top).symlink_to(found.locate_file(top))
            self._borrow(found, need.extras, seen)

    def run(self, program, *args, status=0):
        command = [self.folder / "bin" / program, *args]
        done = subprocess.run(
            command, cwd=self.folder, env=VARIABLES, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    (built,) = folder.iterdir()
    return built


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory, wheel):
    return Environment(tmp_path_factory.mktemp("wheel"), wheel, extras=["models"])


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    """The last commit, with no extras and no Triton, as on a Mac."""
    return Environment(tmp_path_factory.mktemp("git"), f"git+{ROOT.as_uri()}", without=["triton"])


def test_the_wheel_holds_only_sources_and_is_typed(wheel):
    assert wheel.name == f"kvgrove-{kvgrove.__version__}-py3-none-any.whl"
    with ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name}
    source = ROOT / "src"
    paths = (path for kind in ("py", "cu", "cuh") for path in source.rglob(f"*.{kind}"))
    assert files == {"kvgrove/py.typed", *(path.relative_to(source).as_posix() for path in paths)}


@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_attention_runs_and_is_right(request, source):
    installed = request.getfixturevalue(source)
    where = installed.run("python", "-c", "import kvgrove; print(kvgrove.__file__)")
    assert Path(where.strip()).is_relative_to(installed.site)
    printed = installed.run("kvgrove", "bench", "attention", "1,4_256,32")
    assert "Checked against float64" in printed


def test_the_readme_runs(from_wheel):
    from_wheel.run("python", "-c", "\n".join(examples(ROOT / "README.md", "python")))


def test_every_name_imports_without_the_optional_packages(from_git):
    program = """
from importlib.util import find_spec
assert not any(map(find_spec, ["triton", "transformers", "vllm", "matplotlib"]))
from kvgrove import *
import kvgrove.compat.flashinfer, kvgrove.compat.prefix_attn, kvgrove.compat.vllm
"""
    from_git.run("python", "-c", program)


def test_a_missing_extra_is_named_with_its_install_command(from_git):
    described = from_git.run("kvgrove", "info")
    assert 'not installed: pip install ".[models]"' in described
    assert "not installed: pip install triton" in described
    refusal = from_git.run("kvgrove", "bench", "attention", "--plot", "times.png", status=1)
    assert refusal.startswith('error: a plot needs matplotlib: pip install ".[plot]"')


def test_the_main_job_runs_from_the_wheel(from_wheel):
    model, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    options = ("--model", model, "--temperature", "0", "--max-tokens", "12")
    assert "Paris" in from_wheel.run("kvgrove", "generate", *options, question)
