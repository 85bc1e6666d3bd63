"""A site's resident worker, which `fedekd site` starts with its SuperNode's address and the file of their secret."""

import sys
from pathlib import Path

from fedekd_app.federation.client import answer
from fedekd_app.federation.internals import answer_messages

answer_messages(sys.argv[1], Path(sys.argv[2]), answer)
