"""Running the programs that the harness is made of."""

import json
import shlex
import subprocess
from typing import Any

Object = dict[str, Any]


class CommandError(Exception):
    """A program exited with an error. `stderr` has its own words, without the command line."""

    def __init__(self, result: subprocess.CompletedProcess[str]) -> None:
        super().__init__(
            f"`{shlex.join(result.args)}` exited with {result.returncode}:\n"
            f"{result.stdout}{result.stderr}"
        )
        self.stderr = result.stderr


def run(*command: object, stdin: str = "", timeout: float = 300) -> str:
    """Return the command's standard output, or raise CommandError."""
    result = subprocess.run(
        [str(word) for word in command],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    if result.returncode:
        raise CommandError(result)
    return result.stdout


class Kubectl:
    """kubectl, as the administrator, with some flags always given."""

    def __init__(self, *flags: str) -> None:
        self._flags = flags

    def kubectl(self, *args: object, stdin: str = "") -> str:
        return run("kubectl", *self._flags, *args, stdin=stdin)

    def get(self, kind: str, name: str) -> Object:
        found: Object = json.loads(self.kubectl("get", kind, name, "--output=json"))
        return found

    def items(self, kind: str, *flags: str) -> list[Object]:
        found: list[Object] = json.loads(self.kubectl("get", kind, *flags, "--output=json"))[
            "items"
        ]
        return found

    def events(self, about: str, reason: str) -> list[str]:
        """The messages of the Events on the object of that name."""
        selector = f"--field-selector=involvedObject.name={about},reason={reason}"
        return [event["message"] for event in self.items("events", selector)]

    def apply(self, manifest: Object | str, *flags: str) -> None:
        text = manifest if isinstance(manifest, str) else json.dumps(manifest)
        self.kubectl("apply", "--filename=-", *flags, stdin=text)

    def refusal(self, manifest: Object | str) -> str:
        """Apply a manifest that ought to be refused, and return the error that its author sees."""
        try:
            self.apply(manifest)
        except CommandError as error:
            return error.stderr
        raise AssertionError(f"kubectl apply accepted:\n{manifest}")
