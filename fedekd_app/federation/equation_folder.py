"""The shared model's equation as a model folder like a site's."""

from pathlib import Path

import numpy as np
import torch

from fedekd_app.config.plan import Plan
from fedekd_app.data.scaling import target_scale
from fedekd_app.evaluation.exhibits import SHARED_MODEL, Equation
from fedekd_app.inference.export import Exported, Origin, export
from fedekd_app.models.build import Architecture
from fedekd_app.models.wrappers import Blend, Member
from fedekd_app.reporting import model_card
from fedekd_app.storage.files import write_text


def write_shared_model(folder: Path, plan: Plan, equation: Equation) -> None:
    task, architecture = plan.task, Architecture("linear")
    (centre, scale), outcomes = target_scale(task, equation.scaling), len(equation.coefficients)
    weight, bias = np.zeros((task.outputs, *task.input_shape)), np.zeros(task.outputs)
    weight[-outcomes:] = equation.coefficients / scale
    weight[:, : len(task.numeric)] *= [equation.scaling[name][1] for name in task.numeric]
    baseline = tuple(equation.intercepts[0].tolist()) if task.outcome_models[0].horizons else ()
    if not baseline:
        bias[-outcomes:] = (equation.intercepts[:, 0] - centre) / scale
    model = architecture.build(task)
    model.load_state_dict({"1.weight": torch.from_numpy(weight), "1.bias": torch.from_numpy(bias)})
    blend = Blend({"linear": Member(model, adjustment=baseline)})
    origin = Origin({"linear": architecture}, equation.scaling, unused=equation.unused)
    export(folder, "the consortium", plan.model_copy(update={"method": SHARED_MODEL}), blend, origin)
    write_text(folder / model_card.NAME, model_card.model_card(Exported.open(folder).card))
