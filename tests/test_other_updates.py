"""A method that sends something other than what it receives."""

import pytest
import torch
from safetensors.torch import load_file
from support import run, tiny

from fedekd_app.errors import FederationError
from fedekd_app.methods.averaging import average
from fedekd_app.methods.interface import PayloadSpec
from fedekd_app.methods.local import LocalMethod

pytestmark = pytest.mark.usefixtures("no_pages")


class Counting(LocalMethod):
    """Up goes the round's number, three times. Down comes the total so far."""

    def payload(self):
        return PayloadSpec(up="other", down="other", mean="uniform")

    def first_broadcast(self, weights):
        return {"total": torch.zeros(1)}

    def update_like(self, broadcast):
        return {"steps": torch.zeros(3)}

    def client_update(self, state, broadcast, site):
        assert list(broadcast) == ["total"] and broadcast["total"] == 3 * sum(range(site.round))
        return state, {"steps": torch.full((3,), float(site.round))}

    def aggregate(self, state, payloads):
        return state, {"total": payloads.sent["total"] + average(payloads)["steps"].sum()}


class Echoing(Counting):
    def client_update(self, state, broadcast, site):
        return state, broadcast


@pytest.mark.parametrize("changes", [{}, {"folds": 3}, {"privacy.secure-sum": True}])
def test_the_server_and_the_alone_arm_follow_the_declared_update(changes, tmp_path):
    run(tmp_path, tiny({"method": f"{__name__}:Counting"} | changes))
    assert load_file(tmp_path / "proxy.safetensors")["total"] == 3 * (1 + 2)


@pytest.mark.parametrize("changes", [{}, {"privacy.secure-sum": True}])
def test_anything_else_stays_at_the_site(changes, tmp_path):
    with pytest.raises(FederationError):
        run(tmp_path, tiny({"method": f"{__name__}:Echoing", "twin": False} | changes))
    assert "that the method declares" in (tmp_path / "sites/site-0/site.log").read_text()
