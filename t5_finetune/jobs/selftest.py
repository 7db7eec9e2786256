"""Checks this machine's devices against its CPU.

The checks run in another process, so that one which hangs or crashes is reported, and the others still run.
"""

import json
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from t5_finetune.console import excerpt, say
from t5_finetune.errors import UserError
from t5_finetune.machine.description import describe_machine
from t5_finetune.settings.jobs import Selftest

CHECKS = {
    "logits": "Logits match the CPU's",
    "generation": "Generation matches the CPU's",
    "attention": "cuDNN's fused attention matches plain attention",
    "precision": "bfloat16's loss curve follows float32's",
    "replicas": "Several devices equal one",
    "resume": "A stopped run resumes",
    "memory": "A batch that is too large is recovered from",
}
ALL_SECONDS = 280
CHECK_SECONDS = 150


class Outcome(NamedTuple):
    name: str  # of CHECKS
    verdict: Literal["ok", "FAILED", "skipped"]
    detail: str


@dataclass(frozen=True)
class Checked:
    machine: list[str]
    outcomes: list[Outcome]

    @property
    def exit_code(self) -> int:
        return int(any(outcome.verdict == "FAILED" for outcome in self.outcomes))

    def __str__(self) -> str:
        rows = [f"{outcome.verdict:8}{CHECKS[outcome.name]}: {outcome.detail}" for outcome in self.outcomes]
        return "\n".join([*self.machine, "", *rows])


def _messages(settings: Selftest, names: list[str], deadline: float) -> Iterator[dict]:
    """From one process. If it ends before its last check, the last message says why."""
    command = [sys.executable, "-m", "t5_finetune.jobs.selftest_checks", settings.model_dump_json(), *names]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        assert process.stdout is not None
        try:
            while True:
                seconds = max(0.0, min(CHECK_SECONDS, deadline - time.monotonic()))
                timer, started = threading.Timer(seconds, process.kill), time.monotonic()
                timer.start()
                try:
                    line = process.stdout.readline()
                finally:
                    timer.cancel()
                if not line:
                    break
                yield json.loads(line)
            code = process.wait()
        finally:
            process.kill()
        if time.monotonic() - started >= seconds:
            yield {"ended": f"no answer in {seconds:.0f} seconds"}
        else:
            log.seek(0)
            ending = signal.Signals(-code).name if code < 0 else f"exit code {code}"
            yield {"ended": f"the process ended with {ending}: {excerpt(log.read()[-300:], 300)}"}


def selftest(settings: Selftest) -> Checked:
    if unknown := set(settings.checks) - set(CHECKS):
        raise UserError(f"--checks {min(unknown)}: choose from {', '.join(CHECKS)}.")
    deadline = time.monotonic() + ALL_SECONDS
    machine, outcomes = describe_machine(), []
    waiting = [name for name in CHECKS if name in (settings.checks or CHECKS)]
    while waiting and time.monotonic() < deadline:
        for message in _messages(settings, list(waiting), deadline):
            if "devices" in message:
                machine += [] if message["devices"] in machine else [message["devices"]]
            elif "refused" in message:
                outcomes += [Outcome(name, "FAILED", message["refused"]) for name in waiting]
                waiting.clear()
            elif waiting:
                name = waiting.pop(0)
                outcomes.append(
                    Outcome(name, message.get("verdict", "FAILED"), message.get("detail") or message["ended"])
                )
                say(f"Checked {name}: {outcomes[-1].verdict}")
    outcomes += [Outcome(name, "FAILED", "no time was left for it") for name in waiting]
    return Checked(machine, outcomes)
