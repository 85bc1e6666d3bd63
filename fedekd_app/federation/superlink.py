"""The coordinator's SuperLink, as a program: its address on loopback, and then `flower-superlink`'s own arguments."""

import sys

from fedekd_app.federation.internals import superlink_with_credential

if __name__ == "__main__":
    superlink_with_credential(sys.argv.pop(1))
