"""Ending a family of processes. Run as a program, it waits to do that for a parent that is killed outright.

It reads JSON lines until its parent's end of the pipe closes. Each names a folder to remove or a command to run.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

_DYING_SECONDS = 5
_COMMAND_SECONDS = 120


def members(mark: str) -> set[psutil.Process]:
    """The live processes that inherited this environment variable, whoever their parent now is.

    Ray's workers overwrite their environment with their title, so those in a member's session count too.
    """
    sessions, marked = {}, set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if alive(process):
                sessions[process] = os.getsid(process.pid) if os.name == "posix" else process.pid
                if mark in process.environ():
                    marked.add(sessions[process])
    return {process for process, session in sessions.items() if session in marked}


def end(mark: str, grace: float) -> None:
    found = members(mark)
    if grace:
        _signal(found, "terminate")
        _await(found, grace)
    # Stopped first, so that none can start another while they are being killed.
    _signal(found, "suspend")
    while newcomers := members(mark) - found:
        _signal(newcomers, "suspend")
        found |= newcomers
    _signal(found, "kill")
    _await(found, _DYING_SECONDS)


def _signal(processes: Iterable[psutil.Process], action: str) -> None:
    for process in processes:
        with suppress(psutil.Error):
            getattr(process, action)()


def _await(processes: set[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)


def alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _stand_guard(mark: str, grace: float) -> None:
    wishes = [json.loads(line) for line in sys.stdin]
    end(mark, grace)
    for wish in wishes:
        if "run" in wish:
            subprocess.run(wish["run"], timeout=_COMMAND_SECONDS)
        else:
            shutil.rmtree(wish["remove"], ignore_errors=True)


if __name__ == "__main__":
    _stand_guard(sys.argv[1], float(sys.argv[2]))
