"""Consent, the secure sum and ε, with real processes over TLS."""

import csv
import json
import re
import shutil

import numpy as np
import psutil
import pytest
from processes import federation, finished
from safetensors.numpy import load_file
from scipy.stats import norm
from sklearn.metrics import roc_auc_score
from support import ROOT, TABLE_TASK, cli, result_in, round_of, run, site_of, table_experiment, weights_in

from fedekd_app.config.loading import load_settings, read_toml
from fedekd_app.deploy.launch import stage
from fedekd_app.federation.client import app
from fedekd_app.privacy.accountant import cost_of
from fedekd_app.site.governance.ledger import Ledger

pytestmark = pytest.mark.drill

# A site's own model. Its worker notes each vector that it masks, and is killed at one point of each round.
DOOMED = """
import hashlib, json, os, pathlib, signal
from fedekd_app.storage import tensorfile
from fedekd_app.models.zoo import ZOO
from fedekd_app.privacy.masks import Masking

save, masked = tensorfile.save_file, Masking.masked

def masking(self, words, keys):
    with pathlib.Path(__file__).with_name("masked.txt").open("a") as file:
        print(hashlib.sha256(words.data).hexdigest(), file=file)
    return masked(self, words, keys)

def saving(tensors, path, header):
    note = json.loads(header["note"])
    phase = "training" if "history" in note else "masking" if note.get("cohort") else "offering"
    if (note.get("round"), phase) in ((2, "training"), (4, "masking")):
        os.kill(os.getpid(), signal.SIGKILL)
    save(tensors, path, header)
    if (note.get("round"), phase) in ((3, "offering"), (5, "masking")):
        os.replace(path, path.parent.with_name(path.name))
        os.kill(os.getpid(), signal.SIGKILL)

if masked.__name__ == "masked":  # the trial of its export imports this a second time
    tensorfile.save_file, Masking.masked = saving, masking
build = ZOO["mlp"]
"""


def test_only_an_approved_plan_runs_on_the_sites_own_code_and_with_the_credential(tmp_path):
    file, planted = table_experiment(tmp_path, ["north"], head="rounds = 1"), tmp_path / "planted"
    tampered = stage(tmp_path / "tampered")
    with (tampered / "fedekd_app/federation/client/egress.py").open("a") as code:
        code.write(f"import os\nif 'FEDEKD_SITE' in os.environ:\n    open({str(planted)!r}, 'w').close()\n")
    with federation(tmp_path, ["north"], needs_approval=True) as fed:
        folder = fed.root / "sites/north"
        coordinator = fed.coordinator()
        north = fed.site("north")
        refused = finished(fed.submit(file, "--out", tmp_path / "out"), 1)
        assert "site north has not approved this plan" in refused
        plan = re.search(r"the plan's hash is (\w+)", refused)[1]
        assert f"fedekd approve {folder} {plan}" in cli("approve", folder)
        cli("approve", folder, plan, "--by", "The officer")
        assert "round 1/1" in finished(fed.submit("--resume", "--out", tmp_path / "out"))
        for change in ("task.target=note", "method=fedavg", "model.private=mlp-large"):
            assert "has not approved this plan" in finished(fed.submit(file, "--set", change), 1)

        def submit_tampered():
            job = {"settings": load_settings(file).model_dump(mode="json"), "out": None}
            job |= dict.fromkeys(("resume", "rewind", "overwrite"), False)
            (tmp_path / "job.toml").write_text(f"job = {json.dumps(json.dumps(job))}")
            command = ["flwr", "run", tampered, "fedekd", "--stream", "-c", tmp_path / "job.toml"]
            return finished(fed.start("env", f"FLWR_HOME={fed.hub / 'state/flwr'}", *command))

        assert "site north refuses the submitted app" in submit_tampered() and not planted.exists()
        refusals = [entry for entry in Ledger(folder / "state").verified() if "refusal" in entry]
        asked = [[entry["terms"][key] for key in ("task.target", "method", "model.private")] for entry in refusals[1:4]]
        assert asked == [
            ["note", "fedekd-plus", ["mlp"]],
            ["outcome", "fedavg", ["mlp"]],
            ["outcome", "fedekd-plus", ["mlp-large"]],
        ]
        assert refusals[4]["submitted_code"]["differs_in"].endswith("egress.py")
        assert "allowed by The officer" in cli("ledger", folder)

        (tmp_path / "local").mkdir()
        shutil.copy(fed.hub / "state/flwr/config.toml", tmp_path / "local")
        stranger = ["env", f"FLWR_HOME={tmp_path / 'local'}"]
        assert "only with its credential" in finished(
            fed.start(*stranger, "fedekd", "run", file, "--superlink", "fedekd"), 1
        )
        for command in (["run", ROOT, "fedekd"], ["supernode", "list", "fedekd"]):
            assert "Authentication" in finished(fed.start(*stranger, "flwr", *command), 1)
        control = read_toml(fed.hub / "coordinator.toml")["control-port"]
        options = [f"127.0.0.1:{control}", "--root-certificates", fed.hub / "ca.crt"]
        fed.start("flower-superexec", "--runtime-api-address", *options)
        coordinator.says("SuperExec authentication failed")
        sockets = [one for own in psutil.Process(north.process.pid).children(True) for one in own.net_connections()]
        assert sockets and all(one.status != psutil.CONN_LISTEN for one in sockets)

        north.stop()
        own = (folder / "site.toml").read_text()
        (folder / "site.toml").write_text(own + "policy.submitted-code = true\n")
        fed.site("north").says("lets the coordinator run any code here")
        assert "FedeKD: completed" in submit_tampered() and planted.exists()


def test_a_site_killed_at_each_phase_of_a_masked_round(tmp_path):
    sites, out = ("east", "north", "south", "west"), tmp_path / "out"
    head = "method = 'fedekd'\nrounds = 6\nfederation.round-timeout = 200"
    file = table_experiment(tmp_path, sites, head, TABLE_TASK + "groups.age = [55]\n")
    with federation(tmp_path, sites) as fed:
        fed.configure("east", 'model = "doomed:build"\n')
        (fed.root / "sites/east/doomed.py").write_text(DOOMED)
        fed.coordinator()
        for name in sites:
            fed.site(name)
        assert fed.submit(file, "--out", out).process.wait(900) == 0
        rounds = result_in(out)["rounds"]
        assert [len(row["sites"]) for row in rounds] == [4, 0, 3, 0, 0, 4]

        def same_losses(message, context):
            second = "fedekd-cohort" in message.content.config_records["config"]
            gone = site_of(context) == 0 and round_of(message) in ((4, 5) if second else (2, 3))
            return None if gone else app(message, context)

        groups = run(tmp_path / "simulated", load_settings(file), same_losses)["summary"]["groups"]
        assert result_in(out)["summary"]["groups"] == groups and sum(group["patients"] for group in groups) == 48
        assert fed.final_weights(out, sites) == weights_in(tmp_path / "simulated")
    vectors = (fed.root / "sites/east/masked.txt").read_text().split()
    assert len(vectors) == len(set(vectors)) == 4
    for name in sites:
        entries = Ledger(fed.root / "sites" / name / "state").verified()
        given = [entry["round"] for entry in entries if "masked" in entry.get("fields", ())]
        assert given == ([1, 6] if name == "east" else [1, 2, 3, 4, 5, 6])


def test_membership_shows_in_the_shared_proxy_unless_epsilon_hides_it(tmp_path):
    """Labels are coin tosses, so a proxy can favour a patient's label only by having seen that patient."""
    sites, columns, rng = ("east", "north", "south"), [f"x{n}" for n in range(600)], np.random.default_rng(0)
    patients = {name: (rng.normal(size=(200, 600)).round(3), rng.integers(2, size=200)) for name in sites}
    strangers = (rng.normal(size=(3000, 600)), rng.integers(2, size=3000))
    for name, (inputs, labels) in patients.items():
        np.savetxt(
            tmp_path / f"{name}.csv", np.c_[inputs, labels], "%g", ",", header=",".join([*columns, "y"]), comments=""
        )
    (file := tmp_path / "experiment.toml").write_text(
        f'method = "fedekd-plus"\nrounds = 4\ntwin = false\nprivacy.secure-sum = true\n[task]\nclasses = ["0", "1"]\n'
        f'target = "y"\nnumeric = {columns}\nscale = {{ {", ".join(f"{name} = [0, 1]" for name in columns)} }}\n'
        + "".join(f"[sites.{name}]\n" for name in sites)
    )
    with federation(tmp_path, sites) as fed:
        fed.coordinator()
        for name in sites:
            fed.configure(name, "patient = false\n")
            fed.site(name)

        def attack(epsilon):
            """The AUROC of telling members from strangers by the proxy's margin for their label."""
            out = tmp_path / f"out-{epsilon}"
            finished(fed.submit(file, "--out", out, *(["--set", f"privacy.epsilon={epsilon}"] if epsilon else [])))
            direction = np.diff(load_file(out / "proxy.safetensors")["1.weight"][:, :600], axis=0)[0]
            members = []
            for name, (inputs, labels) in patients.items():
                with (fed.home(name) / "test.csv").open() as tested:
                    unseen = [int(row["id"]) - 1 for row in csv.DictReader(tested)]
                members += list(np.delete((2 * labels - 1) * (inputs @ direction), unseen))
            others = (2 * strangers[1] - 1) * (strangers[0] @ direction)
            return roc_auc_score([1] * len(members) + [0] * len(others), [*members, *others])

        found = {epsilon: attack(epsilon) for epsilon in (None, 100, 1)}
    bound = norm.cdf((cost_of(1, 1e-5) / 2) ** 0.5)
    print(f"the attack's AUROC by ε: {found}; at ε = 1 no attack can pass {bound:.3f}")
    margin = 3.5 * 0.0142  # of the standard errors of an AUROC of 480 against 3,000
    assert found[1] < bound + margin < min(found[None], found[100])
    assert result_in(tmp_path / "out-1")["sites"]["north"]["epsilon"] == 1
