"""A deployed site's process for one message, with the CPU seconds that it spent on training and scoring.

Run by speed.py as `message.py SITE.toml ROUND`, where round 0 is the handshake.
"""

import json
import sys
from pathlib import Path

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict

from fedekd_app.federation.client import app
from fedekd_app.federation.internals import allow_messages

file, round = Path(sys.argv[1]), int(sys.argv[2])
allow_messages()
config = json.loads(file.with_name("request.json").read_text()) | {"fedekd-round": round}
config["fedekd-accepted"] = json.dumps({"site-0": max(round - 1, 0)})
content = RecordDict({"config": ConfigRecord(config)})
if round:
    import numpy as np

    content["arrays"] = ArrayRecord({key: Array(value) for key, value in np.load(file.with_name("proxy.npz")).items()})
reply = app(Message(content, 1, "train" if round else "query"), Context(1, 1, {"site": str(file)}, RecordDict(), {}))
print(reply.content["metrics"].get("cpu-seconds", 0))
