"""A user's own app on Flower's own SuperLink and SuperNodes, with none of our commands around them."""

import json

import pytest
from processes import bare_flwr_run, federation, finished, until
from support import ROOT, result_in

from fedekd_app.deploy.processes import free_port, listening

pytestmark = pytest.mark.drill
SITES = ("north", "south", "west")

PROJECT = """
[project]
name = "guarded"
version = "1.0.0"
[tool.flwr.app]
publisher = "example"
components = { serverapp = "guarded:server", clientapp = "guarded:client" }
config = { out = "", resume = false }
"""

APP = """
import os, signal, torch
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from torch.utils.data import DataLoader, TensorDataset
from fedekd_app import FedeKD, respond

server = ServerApp()
client = ClientApp()

@server.main()
def main(grid, context):
    def die_once(round, arrays):
        if round == 1 and not context.run_config["resume"]:
            os.kill(os.getpid(), signal.SIGKILL)

    strategy = FedeKD(min_available_nodes=3, settings={"privacy": {"secure-sum": True, "epsilon": 8}})
    strategy.start(grid, torch.nn.Linear(3, 2), 2, evaluate_fn=die_once, **context.run_config)

@client.query()
@client.train()
@client.evaluate()
def answer(message, context):
    torch.manual_seed(ord(context.node_config["site-name"][0]))
    train, test = (DataLoader(TensorDataset(x, (x.sum(1) > 0).long()), 8) for x in torch.randn(2, 32, 3))
    private, proxy = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    patients = dict.fromkeys(("train", "test"), range(32))
    return respond(message, context, private=private, proxy=proxy, train=train, test=test, patients=patients)
"""


def test_a_bare_flwr_run_that_fails_ends_with_the_cause():
    log = bare_flwr_run(ROOT, "-c", "rounds=-1", "--federation-config", "client-resources-num-cpus=1")
    last = [line for line in log.splitlines() if line.strip() and "logstream" not in line][-1]
    assert "ERROR" in last and "failed: rounds" in last and "Traceback" not in log, log


def test_a_deployed_plug_in_resumes_under_a_secure_sum_and_epsilon(tmp_path, monkeypatch):
    app, out, port = tmp_path / "app", tmp_path / "out", free_port()
    app.mkdir()
    (app / "pyproject.toml").write_text(PROJECT)
    (app / "guarded.py").write_text(APP)
    (tmp_path / "config.toml").write_text(f'[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
    monkeypatch.setenv("FLWR_HOME", str(tmp_path))

    with federation(tmp_path, SITES) as fed:
        fed.start("flower-superlink", "--insecure", "--host=127.0.0.1", f"--port={port}")
        until(lambda: listening(port))
        for name in SITES:
            own = f'site-name="{name}" keys-dir="{fed.root / "sites" / name}" state-dir="{tmp_path / "state"}"'
            options = (f"--superlink=127.0.0.1:{port}", "--host=127.0.0.1", f"--port={free_port()}")
            home = f"FLWR_HOME={tmp_path / name}"
            fed.start("env", home, "flower-supernode", "--insecure", *options, "--node-config", own)

        killed = fed.start("flwr", "run", app, "own", "--stream", "-c", f'out="{out}"')
        killed.process.wait(240)
        assert (out / "checkpoints/round-1.safetensors").exists() and not (out / "result.json").exists(), killed.output
        log = finished(fed.start("flwr", "run", app, "own", "--stream", "-c", f'out="{out}" resume=true'))

    result = result_in(out)
    assert result["status"] == "completed" and [row["round"] for row in result["rounds"]] == [1, 2], log
    for name in SITES:
        assert result["sites"][name]["epsilon"] == pytest.approx(8, rel=1e-3) and result["sites"][name]["score"] is None
        verdict = json.loads(next(tmp_path.glob(f"state/*/{name}/verdict.json")).read_text())
        assert verdict["sizes"]["test"] == 32
