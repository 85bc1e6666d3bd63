"""The settings files and scripts in a provisioned folder."""

from fedekd_app.deploy import CONNECTION

COORDINATOR = """\
format-version = 1
address = "{address}"  # what the sites dial; the server certificate names it
listen = "{listen}"  # where the gateway listens
control-port = {control_port}  # the SuperLink, on 127.0.0.1 only: a run needs state/flwr/credentials.yaml
"""

SITE = """\
# This site's own settings. No run can override them. Paths are relative to this file.
format-version = 1
name = "{name}"
coordinator = "{address}"
data = "data"  # a folder of images; for a table, write its file here, such as "data/patients.csv"
state = "state"  # the private model, its export, the log and the ledger
# patient = "mrn"  # the column of patients' ids, or false where each row is another patient. A plan with ε needs it
# model = "my_models:build"
"""
POLICY = """
# As it is, this site joins only plans that `fedekd approve` has allowed. These rules would bind approved plans too:
# [policy]
# methods = ["fedekd-plus"]
# targets = ["outcome"]
# columns = ["age", "sex"]
# min-patients = 50
# min-peers = 3
# secure-sum = true
# max-epsilon = 8  # over all experiments
"""
WITHOUT_APPROVAL = """
[policy]
require-approval = false  # only a plan of three sites or more with no secure sum still waits for `fedekd approve`
"""

START = '#!/bin/sh\nexec fedekd {role} "$(dirname "$0")" "$@"\n'
RUN = f"""\
#!/bin/sh
# Submit an experiment to this coordinator, which must be running. Takes the arguments of `fedekd run`.
here=$(cd "$(dirname "$0")" && pwd)
FLWR_HOME="${{FEDEKD_STATE_DIR:-$here/state}}/flwr" exec fedekd run --superlink {CONNECTION} "$@"
"""
