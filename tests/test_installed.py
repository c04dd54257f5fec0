"""Copies that are installed outside the checkout, each with only what its extra brings.

Nothing is downloaded: a copy's dependencies are links to this environment's, chosen by walking the
requirements that the built wheel declares.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
SOURCES = "pyproject.toml", "README.md", ".gitignore", "operator", "workload"
PIP = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"
OFFLINE = "--no-deps", "--no-index", "--no-build-isolation"

_IMPORT_ALL = """
import importlib, pkgutil, sys
for name in sys.argv[1:]:
    package = importlib.import_module(name)
    for each in pkgutil.walk_packages(getattr(package, "__path__", []), name + "."):
        if not each.name.endswith("__main__"):
            importlib.import_module(each.name)
"""


class Copy:
    def __init__(self, folder, wheel, extra=None):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        self.python = folder / "venv/bin/python"
        subprocess.run([*PIP, "--python", self.python, "install", *OFFLINE, wheel], check=True)
        [self.site] = folder.glob("venv/lib/*/site-packages")
        [self._own] = metadata.distributions(path=[str(self.site)])
        self._bring(self._own, extra or "", set())

    def _bring(self, distribution, extra, seen):
        for needed in map(Requirement, distribution.requires or ()):
            if needed.marker and not needed.marker.evaluate({"extra": extra}):
                continue
            found = self._own if needed.name == "trimtab" else metadata.distribution(needed.name)
            assert needed.specifier.contains(found.version, prereleases=True), needed
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (self.site / top).exists():
                    (self.site / top).symlink_to(found.locate_file(top))
            for each in ("", *needed.extras):
                if (found.name, each) not in seen:
                    seen.add((found.name, each))
                    self._bring(found, each, seen)

    def run(self, program, *words):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
        environment["PATH"] = os.defpath
        command = [self.python.with_name(program), *words]
        options = {"cwd": self.folder, "env": environment, "capture_output": True, "text": True}
        return subprocess.run(command, timeout=400, **options)

    def succeeds(self, *command):
        result = self.run(*command)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def advises(self, *command):
        """The extra that the one line of complaint says to install."""
        result = self.run(*command)
        [line] = result.stderr.splitlines()
        *install, requirement = shlex.split(line.partition("Run: ")[2])
        assert (result.returncode, install) == (2, [str(self.python), "-m", "pip", "install"]), line
        return requirement


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A file that .gitignore hides from git is missing here, as it would be for a user."""
    folder = tmp_path_factory.mktemp("repository")
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    git = "git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in ("init -q", "add .", "commit -q --no-gpg-sign -m all"):
        subprocess.run([*git, *words.split()], check=True)
    return folder


def build(source, folder):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, source], check=True)
    [wheel] = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    return build(f"git+{repository.as_uri()}", tmp_path_factory.mktemp("wheel"))


def test_a_git_url_and_the_checkout_give_the_same_wheel(wheel, tmp_path):
    assert build(ROOT, tmp_path).read_bytes() == wheel.read_bytes()


def test_the_bare_package_has_the_agent_and_says_what_the_rest_needs(wheel, tmp_path):
    copy = Copy(tmp_path, wheel)
    copy.succeeds("python", "-c", "import trimtab.agent.supervisor, trimtab.probe.main")
    *_, complaint = copy.run("python", "-c", "from trimtab import join").stderr.splitlines()
    assert complaint.startswith("ModuleNotFoundError: trimtab.join needs torch")
    assert complaint.endswith(f"Run: {copy.python} -m pip install 'torch>=2.5'")
    assert copy.advises("trimtab", "--help") == "trimtab[cli]"
    assert copy.advises("kubectl_complete-trimtab", "st") == "trimtab[cli]"
    assert copy.advises("python", "-m", "trimtab_operator.kube") == "trimtab[operator]"
    assert copy.advises("python", "-m", "trimtab_operator.power") == "trimtab[operator]"


def test_the_cli_extra_works_alone(wheel, tmp_path):
    copy = Copy(tmp_path, wheel, "cli")
    copy.succeeds("python", "-c", _IMPORT_ALL, "trimtab_operator.cli")
    copy.succeeds("kubectl-trimtab", "validate", ROOT / "examples/gpt.yaml")
    for verb in ("status", "nodes", "audit"):  # these import the client only when they run
        result = copy.run("trimtab", verb, "--kubeconfig=absent")
        assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert copy.advises("trimtab", "demo") == "trimtab[all]"
    words = ROOT / "README.md", "--tokenizer=any", "--out=shards"
    assert copy.advises("trimtab", "tokenize", *words) == "trimtab[tokenize]"
    assert copy.advises("python", "-m", "trimtab_operator.kube") == "trimtab[operator]"


def test_the_operator_extra_works_alone(wheel, tmp_path):
    Copy(tmp_path, wheel, "operator").succeeds("python", "-c", _IMPORT_ALL, "trimtab_operator")


def test_the_tokenize_extra_works_alone(wheel, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"end": 0, "?": 1}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    words = ROOT / "README.md", "--tokenizer=tokenizer.json", "--eos=end", "--out=shards"
    Copy(tmp_path, wheel, "tokenize").succeeds("trimtab", "tokenize", *words)
    assert list((tmp_path / "shards").iterdir())


def test_with_all_the_demo_tunes_reshards_with_no_step_lost_and_leaves_a_report(wheel, tmp_path):
    (mine := tmp_path / "trimtab-demo.html").write_text("mine")
    output = Copy(tmp_path, wheel, "all").succeeds("trimtab", "demo", "--steps=100")
    assert "loaderWorkers from 0 to" in output
    assert "going on with replicas of widths 1+2" in output
    assert "with 0 steps lost" in output
    assert re.search(r"^Goodput was [1-9]\d?%; .*start-up", output, re.MULTILINE)
    report = tmp_path / "trimtab-demo-2.html"
    assert output.endswith(f"The report is in {report}\n")
    assert "replicas of widths 1+2" in report.read_text()
    assert mine.read_text() == "mine"
