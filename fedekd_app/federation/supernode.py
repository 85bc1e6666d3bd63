"""A site's SuperNode, as a program: the coordinator's address, and the folder that holds ca.crt and node.key.

It hands each message to a resident worker, which has the installed code. What a coordinator submits is never run.
"""

import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Error, Message

from fedekd_app.federation.internals import APP_CRASHED, answer_messages


class Worker:
    """A process of its own, so that the node stays online if it dies, and says so at once."""

    command = (sys.executable, "-P", "-m", "fedekd_app.federation.client")
    process: "subprocess.Popen[bytes] | None" = None

    def answer(self, message: Message, bundle: bytes) -> Message:
        if not self.process or self.process.poll() is not None:
            self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
            # Only our own two processes write these pickles. None comes from the network.
            pickle.dump((message, bundle), self.process.stdin)
            self.process.stdin.flush()
            reply: Message = pickle.load(self.process.stdout)
            return reply
        self.process.kill()
        self.process.communicate()
        print("the worker ended, perhaps for want of memory; the next message starts another", flush=True)
        return Message(Error(APP_CRASHED, "the site's worker ended"), reply_to=message)


if __name__ == "__main__":
    address, folder = sys.argv[1], Path(sys.argv[2])
    key = load_ssh_private_key((folder / "node.key").read_bytes(), None)
    assert isinstance(key, EllipticCurvePrivateKey)
    answer_messages(address, folder / "ca.crt", key, Worker().answer)
