"""The GPU path: what can be known of it with no GPU, and whole runs where there is one."""

import numpy as np
import pytest
import torch
from second_device import OTHER, SecondDevice
from support import run, table_experiment, tiny
from torch import nn

from fedekd_app.config.loading import expand, load_settings
from fedekd_app.config.sections import Runtime
from fedekd_app.deploy import launch
from fedekd_app.errors import DeviceError
from fedekd_app.training import engine
from fedekd_app.training.engine import Engine, device_named


@pytest.fixture
def cards(monkeypatch):
    def fit(*capabilities, driver=True):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: driver)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capabilities[index])
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_100", "compute_120"])

    return fit


def test_a_card_is_used_only_if_this_pytorch_can_run_on_it(cards, monkeypatch):
    monkeypatch.setattr(engine, "_warn_once", (warnings := []).append)
    cards((6, 1), (8, 6))
    assert device_named("cuda:1") == torch.device("cuda", 1)
    assert device_named("auto").type == "cpu" and "sm_61" in warnings[0]
    for name, cause in (("cuda", "sm_61, and this PyTorch needs sm_75"), ("cuda:2", "only 2")):
        with pytest.raises(DeviceError, match=cause):
            device_named(name)
    cards((8, 6), driver=False)
    with pytest.raises(DeviceError, match="driver"):
        device_named("cuda")


def test_mps_is_a_device_where_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert Engine.resolve(Runtime(device="mps"), images=True) == Engine(torch.device("mps"), "float32")


def test_forced_bfloat16_without_the_hardware_warns(monkeypatch):
    monkeypatch.setattr(engine, "_warn_once", (warnings := []).append)
    monkeypatch.setattr(engine, "_has_bfloat16", lambda _: False)
    assert Engine.resolve(Runtime(device="cpu", precision="bfloat16"), images=True).precision == "bfloat16"
    assert "ten times slower" in warnings[0]


def test_scoring_shrinks_its_slices_until_they_fit():
    class Hungry(nn.Module):
        def forward(self, inputs):
            if len(inputs) > 3:
                raise torch.OutOfMemoryError
            return 2 * inputs

    assert torch.equal(Engine().frozen(Hungry())(inputs := torch.rand(50, 2)), 2 * inputs)


def test_float32_on_a_gpu_is_not_tf32():
    with Engine(torch.device("cuda")).arithmetic():
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_as_many_sites_fit_a_gpu_as_were_asked_for(monkeypatch):
    monkeypatch.setattr(launch, "_gpus", lambda _: 1)
    for count in range(1, 65):
        share = launch.resources(Runtime(sites_per_gpu=count), 99)[1]["client-resources-num-gpus"]
        assert int(1 / float(np.float32(share))) == count
    assert "client-resources-num-gpus" not in launch.resources(Runtime(device="cuda:1"), 9)[1]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["table", "fedekd-plus", "feddyn", "fedtype"])
def test_no_tensor_is_left_on_the_wrong_device(case, tmp_path, monkeypatch, no_pages):
    monkeypatch.setattr(engine, "device_named", lambda name: OTHER)
    small = {"method": case, "data.sites": 2, "data.samples": 60, "train.batch-size": 64, "proxy.batch-size": 64}
    settings = load_settings(table_experiment(tmp_path, head="rounds = 3")) if case == "table" else tiny(small)
    with SecondDevice() as device:
        run(tmp_path / "out", settings)
    assert device.operations > 100 and not device.faults


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("case", ["table", "fedekd", "fedekd-plus", "feddyn", "fedtype"])
def test_a_gpu_gives_the_scores_of_the_cpu(case, tmp_path, no_pages):
    def sites_on(device):
        where = {"runtime.device": device, "runtime.precision": "float32"}
        settings = load_settings(table, expand(where)) if case == "table" else tiny({"method": case} | where)
        return run(tmp_path / device, settings)["sites"].values()

    table = table_experiment(tmp_path, head="rounds = 3")
    for cpu, gpu in zip(sites_on("cpu"), sites_on("cuda"), strict=True):
        assert (cpu["device"], gpu["device"]) == ("cpu", "cuda")
        assert gpu["score"] == pytest.approx(cpu["score"], abs=0.1)
