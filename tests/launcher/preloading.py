"""The program of `test_template`: one launcher's part, with a fork of it for each case.

Prints, for each package, what its template says; and for each script, what its worker printed.
"""

import json
import os
import sys
from pathlib import Path

from trimtab.launcher import imports, replay, template

PER_WORKER = {"RANK": "0", "LOCAL_RANK": "0"}


def in_fork(function, *arguments):
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        os.dup2(writer, 1)
        os.dup2(writer, 2)
        try:
            function(*arguments)
        except Exception as error:
            print(repr(error))
        os._exit(0)
    os.close(writer)
    with open(reader) as output:
        text = output.read()
    os.waitpid(pid, 0)
    return text.strip()


def work(hook, record, script):
    os.environ.update(PER_WORKER)
    hook.start(record.path, lambda: os._exit(0))
    exec(script, {"os": os, "sys": sys, "torch": torch})


def build(hook, script):
    in_fork(work, hook, record := imports.SharedFile(), script)
    Path("touched").unlink(missing_ok=True)
    stdout = os.dup(1)
    built = template.build(imports.shared_by([record]), hook, PER_WORKER)
    os.dup2(stdout, 1)
    return built


def judge(hook, script):
    built = build(hook, script)
    print(json.dumps([built.imports, built.obstacle, torch.standin.opened()]))
    assert not Path("touched").exists()


def restart(hook, first, scripts):
    assert not build(hook, first).obstacle
    record = imports.SharedFile()
    print(json.dumps({name: in_fork(work, hook, record, text) for name, text in scripts.items()}))


if __name__ == "__main__":
    import numpy.random  # noqa: F401
    import torch

    vars(os).pop("memfd_create", None)  # as in many of conda's and uv's Pythons
    template.IMPORT_SECONDS = sys.modules["trimtab.launcher.trial"].IMPORT_SECONDS = 3
    firsts, first, scripts = json.loads(sys.argv[1])
    hook = replay.Replay(PER_WORKER, imports.SharedFile())
    judged = {name: in_fork(judge, hook, script) for name, script in firsts.items()}
    print(json.dumps([judged, in_fork(restart, hook, first, scripts)]))
