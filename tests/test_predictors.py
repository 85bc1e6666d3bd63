"""Any Predictor goes through export, `load_model`, `predict`, the card and ONNX, which know nothing else of it."""

import json

import numpy as np
import pytest
import torch

from fedekd_app import FedeKDError, load_model, predict
from fedekd_app.config.plan import Plan
from fedekd_app.inference.export import Origin, export
from fedekd_app.inference.onnx import write_onnx
from fedekd_app.models.build import Architecture
from fedekd_app.models.estimator import Estimator
from fedekd_app.models.predictor import Predictor
from fedekd_app.models.trees import Trees
from fedekd_app.models.wrappers import Blend, Member
from fedekd_app.reporting.model_card import model_card
from fedekd_app.tasks.classification import Classification

TASK = Classification(classes=("a", "b", "c"), target="y", numeric=("x",))
INPUTS = torch.tensor([[-1.0, 0], [0.5, 0], [0, 1], [2, 0]])


class Powers(Predictor):
    kind = "powers"

    def __init__(self, power, weights):
        super().__init__()
        self.power = power
        self.register_buffer("weights", weights)

    def forward(self, inputs):
        return inputs**self.power @ self.weights

    def summary(self):
        return f"inputs to the power {self.power}"

    def description(self):
        return {"power": self.power}

    @classmethod
    def load(cls, description, tensors, loading):
        return cls(description["power"], tensors["weights"])


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (package := tmp_path / "powers-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: powers\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[fedekd.predictors]\npowers = {__name__}:Powers\n")
    monkeypatch.syspath_prepend(tmp_path)
    return package


def exported(folder, **models):
    blend = Blend({role: Member(model, 0.5) for role, model in models.items()})
    export(
        folder / "model", "north", Plan(task=TASK), blend, Origin({"private": Architecture("linear")}, {"x": (0, 1)})
    )
    return blend


def tree():
    leaves = torch.arange(4.0)[None, :, None] * torch.tensor([1.0, 0, -1])
    return Trees(torch.tensor([[0, 1]]), torch.tensor([[0.5, 0]]), leaves)


def test_a_trees_answers_are_its_leafs_digits():
    assert tree()(INPUTS)[:, 0].tolist() == [0, 0, 1, 2]


def test_a_predictor_from_another_package_is_found_only_while_it_is_installed(installed, tmp_path):
    blend = exported(tmp_path, squares=Powers(2, torch.randn(2, 3)), boosting=tree())
    assert torch.equal(load_model(tmp_path / "model")(INPUTS), blend(INPUTS))
    (tmp_path / "new.csv").write_text("x\n-1\n0.5\n")
    found = predict(tmp_path / "model", tmp_path / "new.csv").probabilities
    np.testing.assert_allclose(found, blend(INPUTS[:2]).softmax(1), atol=1e-6)
    card = model_card(json.loads((tmp_path / "model/model.json").read_text()))
    assert "squares (inputs to the power 2), boosting (gradient-boosted trees)" in card
    (installed / "entry_points.txt").unlink()
    with pytest.raises(FedeKDError, match="no predictor of the kind 'powers' is installed"):
        load_model(tmp_path / "model", trust_code=True)


@pytest.mark.slow
def test_an_estimator_needs_no_code_and_joins_the_others_in_one_onnx_file(installed, tmp_path):
    import onnx
    import onnxruntime
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.neighbors import KNeighborsClassifier

    rows = np.random.default_rng(0).normal(size=(60, 2)).astype(np.float32)
    labels = 2 * (rows.sum(1) > 0)  # it never sees the class b
    forest = RandomForestClassifier(5, random_state=0).fit(rows, labels)
    blend = exported(
        tmp_path,
        private=Estimator.of(forest, 2, 3),
        twin=Estimator.of(KNeighborsClassifier().fit(rows, labels), 2, 3),
        boosting=tree(),
        squares=Powers(2, torch.randn(2, 3)),
    )
    chances = load_model(tmp_path / "model").network.members["private"].model(INPUTS).softmax(1)
    np.testing.assert_allclose(chances[:, [0, 2]], forest.predict_proba(INPUTS.numpy()), atol=1e-3)
    write_onnx(tmp_path / "model", tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"inputs": INPUTS.numpy()})
    np.testing.assert_allclose(found, blend(INPUTS), atol=1e-5)


def test_an_estimators_graph_may_name_no_file():
    import onnx

    tensor = onnx.TensorProto(name="weights", external_data=[{"key": "location", "value": "weights.bin"}])
    graph = onnx.ModelProto(graph=onnx.GraphProto(initializer=[tensor])).SerializeToString()
    stored = Estimator("Ridge", graph, 2, None)
    with pytest.raises(FedeKDError, match="names a file to read"):
        Estimator.load(stored.description(), stored.tensors(), None)
