"""What a template imports ahead of time, and that a worker cannot tell."""

import json
import os
import site
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests import standin
from tests.agent.test_supervisor import agent_of
from tests.local.runs import alive, until, write
from trimtab.pod.ipc import TEMPLATE_NAME
from trimtab.protocol import Plan, State

pytestmark = pytest.mark.slow

# A package's source, and why it is left to the worker. Workers have a RANK of 0.
UNSAFE = {
    "rank": ("RANK = os.environ.get('LOCAL_RANK')", "reads LOCAL_RANK"),
    "loop": ("ONES = [k for k, v in os.environ.items() if k == 'RANK' and int(v)]", "reads RANK"),
    "copy": ("SAVED = dict(os.environ)", "keeps a copy of the environment"),
    "gpu": ("torch.ones(1, device='standin')", "opens a GPU"),
    "group": ("torch.distributed.is_initialized()", "looks at the process group"),
    "patch": ("torch.nn.Linear.forward = print", "patches torch"),
    "thread": ("threading.Thread(target=time.sleep, args=[9]).start()", "starts a thread"),
    "socket": ("import socket; KEPT = socket.socket()", "leaves a file or a socket open"),
    "write": ("open('touched', 'w').close()", "writes touched"),
    "process": ("os.system('touch touched')", "starts a process"),
    "draw": ("torch.rand(1)", "draws random numbers or sets a seed"),
    "generator": ("import numpy; RNG = numpy.random.default_rng()", "makes a random generator"),
    "logging": ("import logging; logging.basicConfig()", "configures logging"),
    "plugin": ("import own", "runs "),
    "crash": ("sys.dont_write_bytecode and os.kill(os.getpid(), 9)", "crashes or hangs"),
    "hang": ("sys.dont_write_bytecode and time.sleep(1000)", "crashes or hangs"),
}
# After these scripts' first import, a template could not follow.
UNRECORDED = {
    "patched": "import plain; torch.nn.Linear = None; import library",
    "dtype": "import plain; torch.set_default_dtype(torch.float64); import library",
}
LIBRARY = """
import atexit, importlib.util, os, random, warnings
PID, HOME, RNG = os.getpid(), os.environ.get("LIBRARY_HOME"), random.Random()
OPTIONS = {key: value for key, value in os.environ.items() if key.startswith("NOTHING_")}
EXTRA = bool(importlib.util.find_spec("extra"))
os.environ["LIBRARY_LOADED"] = "yes"
warnings.filterwarnings("error", "from library")
atexit.register(print, "goodbye")
print("hello")
"""
SET = "os.environ['LIBRARY_HOME'] = 'mine'; "
USE = "import plain, own, library; print(library.HOME, library.PID != os.getpid())"
SEEN = (
    "print('library' in sys.modules, os.getenv('LIBRARY_LOADED'), "
    "'from library' in str(sys.modules['warnings'].filters)); "
)
EXIT = "sys.modules['atexit']._run_exitfuncs()"
CONNECT = "import socket; peer = socket.socket(); "
SCRIPTS = {
    "same": SET + USE,
    "hidden": f"{SET}import plain, importlib.util as u; u.find_spec('library'); {SEEN}{EXIT}",
    "revealed": f"{SET}{USE}; {SEEN}{EXIT}",
    "part": f"{SET}{USE}; print(hasattr(library, 'part')); import library.part; library.part",
    "random": f"{SET}{USE}; print(library.RNG.random())",
    "random again": f"{SET}{USE}; print(library.RNG.random())",
    "late": f"{SET}import plain; {CONNECT}os.environ['LIBRARY_HOME'] = 'other'; {USE}",
    "late native": f"{SET}import plain; {CONNECT}sys.path.append('/more'); {USE}; import native",
    "variable": USE,
    "path": f"{SET}sys.path.append('/more'); {USE}",
    "patch": f"{SET}torch.nn.Linear = None; {USE}",
    "skip": f"{SET}import library",
    "local": f"{SET}open('code/extra.py', 'w').close(); {USE}",
    "upgrade": f"{SET}open(__import__('importlib').util.find_spec('plain').origin, 'w'); {USE}",
}


def installed(folder):
    """Return a folder for packages that count as installed, and the variables that make it so."""
    packages = folder / "user" / Path(site.getusersitepackages()).relative_to(site.getuserbase())
    packages.mkdir(parents=True)
    return packages, {"PYTHONUSERBASE": str(folder / "user"), "PYTHONDONTWRITEBYTECODE": ""}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    packages, variables = installed(folder)
    (packages / "__pycache__").mkdir()
    for name, (source, _) in UNSAFE.items():
        write(packages / f"unsafe_{name}.py", f"import os, sys, threading, time, torch\n{source}")
    write(packages / "plain.py", "")
    write(packages / "native.py", "import ctypes; ctypes.CDLL('libm.so.6')")
    write(packages / "library/__init__.py", LIBRARY)
    write(packages / "library/part.py", "")
    write(folder / "code/own.py", "")
    firsts = {name: f"import plain, unsafe_{name}, library" for name in UNSAFE} | UNRECORDED
    cases = json.dumps([firsts, f"{SET}{USE}; import library.part, native", SCRIPTS])
    variables |= standin.environment()
    variables["PYTHONPATH"] += f":{folder / 'code'}:{packages}"
    command = [sys.executable, "-u", "-m", "tests.launcher.preloading", cases]
    output = subprocess.check_output(command, cwd=folder, env=os.environ | variables)
    judged, restarted = json.loads(output)
    return judged, json.loads(restarted)


@pytest.mark.parametrize("name", UNSAFE)
def test_a_template_stops_before_an_unsafe_import_and_opens_no_gpu(outcomes, name):
    made, obstacle, opened = json.loads(outcomes[0][name])
    assert obstacle.startswith(f"unsafe_{name} {UNSAFE[name][1]}")
    assert (made, opened) == (1, [])


@pytest.mark.parametrize("name", UNRECORDED)
def test_a_template_stops_where_the_script_has_changed_torch(outcomes, name):
    assert json.loads(outcomes[0][name]) == [1, "", []]


def test_an_import_takes_effect_when_the_script_makes_it(outcomes):
    printed = outcomes[1]
    assert printed["same"] == "hello\nmine True"
    assert printed["hidden"] == "False None False"
    assert printed["revealed"] == "hello\nmine True\nTrue yes True\ngoodbye"
    assert printed["part"] == "hello\nmine True\nFalse"


def test_workers_do_not_share_a_module_s_unseeded_generator(outcomes):
    draws = {float(outcomes[1][name].split()[-1]) for name in ("random", "random again")}
    assert len(draws) == 2


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("variable", "LIBRARY_HOME has changed"),
        ("path", "working directory has changed"),
        ("patch", "torch.nn has been patched"),
        ("skip", "no longer begins with it"),
        ("local", "extra.py has come or gone"),
        ("upgrade", "plain.py has changed"),
    ],
)
def test_a_worker_starts_over_if_an_import_might_differ(outcomes, name, reason):
    assert outcomes[1][name].startswith("[trimtab] starting over: ")
    assert outcomes[1][name].endswith(reason)


def test_a_worker_that_may_have_peers_imports_again(outcomes):
    assert outcomes[1]["late"].endswith("LIBRARY_HOME has changed\nhello\nother False")


def test_a_worker_exits_only_when_it_would_load_native_code_again(outcomes):
    *_, used, last = outcomes[1]["late native"].splitlines()
    assert used == "mine False"
    assert last.startswith("[trimtab] this worker must restart to import native: ")


SCRIPT = """
import json, os, pathlib, time
{}
import big
with open("workers", "a") as file:
    print(json.dumps([os.getpid(), big.PID != os.getpid(), big.HOME]), file=file)
time.sleep(1000)
"""


def test_restarts_and_spares_use_a_template_for_as_long_as_it_holds(tmp_path, monkeypatch, capfd):
    packages, variables = installed(tmp_path)
    for name, value in (variables | {"PYTHONPATH": str(packages)}).items():
        monkeypatch.setenv(name, value)
    parts = [write(packages / f"big/part{index}.py", "").stem for index in range(40)]
    reads = "import os\nPID, HOME = os.getpid(), os.getenv('BIG_HOME')\n"
    write(packages / "big/__init__.py", f"{reads}from . import {', '.join(parts)}")
    script, workers = write(tmp_path / "train.py", SCRIPT.format("")), tmp_path / "workers"
    plans = iter(range(1, 100))

    def restart():
        operator.send(Plan(number := next(plans)))
        idle = operator.report(lambda report: (report.plan, report.state) == (number, State.IDLE))
        workers.write_text("")
        operator.send(Plan(next(plans), ("pod",), "127.0.0.1", idle.store_port))
        until(lambda: workers.read_text().endswith("\n"), "the script")
        return json.loads(workers.read_text())

    def await_template():
        until(lambda: "41 more modules" in capfd.readouterr().err, "a template")
        tree = psutil.Process(operator.agent.pid).children(recursive=True)
        [template] = (each for each in tree if each.name() == TEMPLATE_NAME)
        return template

    with agent_of(tmp_path, [sys.executable, "train.py"], warm=True) as operator:
        template = await_template()  # as a spare does, from the script's text
        pid, *seen = restart()
        first = psutil.Process(pid)
        assert (seen, first.ppid(), first.name()) == (
            [True, None],
            template.ppid(),
            "python rank 0",
        )
        assert restart()[1:] == [True, None]
        assert not alive(first)

        template.suspend()
        until(lambda: not alive(template), "the end of a stopped template")
        restart()
        template = await_template()  # from what the workers imported
        assert restart()[1:] == [True, None]

        write(script, SCRIPT.format("os.environ['BIG_HOME'] = 'new'"))
        assert restart()[1:] == [False, "new"]
        assert "starting over" in capfd.readouterr().err
        until(lambda: not alive(template), "the end of the template")
