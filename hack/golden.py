"""Record what a release stores and sends, for tests/golden. It runs that release's own code.

git worktree add /tmp/release COMMIT
.venv/bin/python -m hack.golden /tmp/release
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent

SCRIPT = """
import os, time, torch, trimtab
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
run = trimtab.join(model, optimizer, torch.ones(8, 1), global_batch_size=4)
for step in run.steps(40):
    with step:
        for batch in step.micro_batches():
            step.backward(model(batch).square().mean())
        step.commit()
    time.sleep(0.25)
    if step.number == 5 and not run.is_leader:
        print("step 5", flush=True)
        os.kill(os.getpid(), 9)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="of the release")
    checkout = parser.parse_args().checkout.resolve()
    packages = os.pathsep.join(str(checkout / each) for each in ("operator", "workload"))
    if os.environ.get("PYTHONPATH") != packages:  # so that every child runs the release too
        path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        os.execve(
            sys.executable, sys.orig_argv, os.environ | {"PYTHONPATH": packages, "PATH": path}
        )
    describe = ["git", "-C", checkout, "describe", "--tags", "--always", "--dirty"]
    name = subprocess.check_output(describe, text=True).strip()
    if (out := ROOT / "tests/golden/releases" / name).exists():
        parser.error(f"{out} exists, and what a release wrote never changes")
    with tempfile.TemporaryDirectory() as temporary:
        draft, scratch = Path(temporary, "draft"), Path(temporary, "scratch")
        scratch.mkdir()
        for record in (_records, _checkpoints, _trainer, _tokens, _run):
            record(draft, scratch)
        shutil.copytree(draft, out)
    print(out)


def _records(out: Path, _: Path) -> None:
    from tests.golden import fields, records
    from trimtab import protocol

    for name, form in records.FORMATS.items():
        value = fields.filled(form.kind, form.given)
        record = {
            "written": json.loads(form.write(value)),
            "meaning": form.meaning_of(value),
            "defaults": fields.defaults(form.kind),
            "choices": fields.choices(form.kind),
        }
        if name in records.MESSAGES:
            record["accepted"] = fields.accepted(form.kind)
        _write(out / "records" / f"{name}.json", record)
    _write(out / "conventions.json", records.conventions())
    last: dict[type, object] = {}
    with (out / "conversation.jsonl").open("wb") as lines:
        for message in records.conversation():
            lines.write(protocol.encode(message, last.get(type(message))))
            last[type(message)] = message


def _checkpoints(out: Path, scratch: Path) -> None:
    from tests.golden import training

    _write(out / "draws.json", training.draws())
    whole = training.train("join", 1, scratch / "undisturbed", training.STEPS, seed=0)
    _write(out / "checkpoints/undisturbed.json", whole)
    for loop in training.LOOPS:
        training.train(loop, 2, scratch / loop, training.SAVED, seed=0)
        shutil.copytree(scratch / loop, out / "checkpoints" / loop)


def _trainer(out: Path, scratch: Path) -> None:
    from tests.golden import trainer

    _write(out / "trainer/undisturbed.json", trainer.train(scratch / "trainer", seed=0))
    _write(out / "trainer/stopped.json", trainer.train(scratch / "stopped", 0, "stopped"))
    trainer.train(scratch / "terminated", 0, "terminated")
    for ending in ("stopped", "terminated"):
        shutil.copytree(scratch / ending, out / "trainer" / ending)


def _tokens(out: Path, _: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    from trimtab import TokenDataset

    # An id above 255 shows the order of bytes.
    words = {"<s>": 0, "</s>": 1, "the": 2, "tab": 3, "turns": 4, "rudder": 300}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="the"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    (folder := out / "tokens").mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    documents = ["the tab turns the rudder", "the rudder turns", "tab"]
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in documents))
    command = ["tokenize", "text.jsonl", "--tokenizer", "tokenizer.json", "--shard-tokens", "8"]
    command += ["--bos", "<s>", "--eos", "</s>"]
    subprocess.run(["trimtab", *command, "--out", "shards"], cwd=folder, check=True)
    dataset = TokenDataset(folder / "shards", 3)
    samples = [dataset[n]["input_ids"].tolist() for n in range(len(dataset))]
    read = {"command": command, "samples": samples, "vocabulary_size": dataset.vocabulary_size}
    _write(folder / "samples.json", read)


def _run(out: Path, scratch: Path) -> None:
    (scratch / "train.py").write_text(SCRIPT)
    trainer = {"name": "trainer", "image": "unused", "command": ["python", "train.py"]}
    spec = {"nodes": 2, "minNodes": 1, "checkpoint": {"path": "checkpoints"}}
    spec["template"] = {"spec": {"containers": [trainer]}}
    kind = {"apiVersion": "trimtab.dev/v1alpha1", "kind": "TrainingJob"}
    _write(scratch / "job.json", kind | {"metadata": {"name": "golden"}, "spec": spec})
    subprocess.run(["trimtab", "run", "job.json", "--out", out / "run"], cwd=scratch, check=True)


def _write(file: Path, value: object) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(value, indent=1) + "\n")


if __name__ == "__main__":
    main()
