"""A site's resident worker. Its SuperNode writes messages to its input, and reads the replies from its output."""

import os
import pickle
import sys

from flwr.app import Context, RecordDict

from fedekd_app.federation.client import answer

# A site's own model may print or read, and must not get these two.
with os.fdopen(os.dup(0), "rb") as messages, os.fdopen(os.dup(1), "wb") as replies:
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while messages.peek(1):
        message, bundle = pickle.load(messages)
        context = Context(message.metadata.run_id, message.metadata.dst_node_id, {}, RecordDict(), {})
        pickle.dump(answer(message, context, bundle), replies)
        replies.flush()
