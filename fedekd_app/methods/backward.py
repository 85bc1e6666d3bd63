"""FedeKD's gated backward distillation, from whichever proxy, and as far as the site has learned to trust it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated

import torch
from torch import Tensor, nn

from fedekd_app.config.catalogue import ENERGIES
from fedekd_app.config.sections import Gate
from fedekd_app.distill.energies import Energy, View
from fedekd_app.distill.gate import gate_weights, gated_distance
from fedekd_app.distill.opinion_pool import Trust, learn_trust
from fedekd_app.errors import ModelError
from fedekd_app.methods.interface import SiteRound, State
from fedekd_app.methods.method_config import Key, MethodConfig
from fedekd_app.models.wrappers import recording_features
from fedekd_app.references import resolve
from fedekd_app.seeds import derive
from fedekd_app.training.loop import Learner, fit
from fedekd_app.training.samples import Batch, Teacher, outputs_on

#: The share of its labels that a site takes to be wrong. This metric stays at the site.
WRONG_LABELS = "wrong-labels"


class GateConfig(MethodConfig):
    gate: Annotated[Gate, Key("gate")]
    code_dir: Annotated[Path | None, Key("model.code-dir")] = None


def backward(
    config: GateConfig, state: State, proxy: nn.Module | None, site: SiteRound, offset: Tensor | float = 0.0
) -> None:
    """Train the private model and validate it. It has labels alone at first, and while there is no proxy yet."""
    if proxy is None or state.fresh or not config.gate.lambda_kd:
        site.metrics["train-loss"] = site.fit_labels(state.private, site.local_epochs())
    else:
        _distil(config, state.private, proxy, offset, site)
    site.validate(state.private.model)


def _distil(config: GateConfig, private: Learner, proxy: nn.Module, offset: Tensor | float, site: SiteRound) -> None:
    gate, epochs = config.gate, site.local_epochs()
    energy = energy_of(config)
    trust = _trust(private, proxy, offset, site) if _learns(gate) else Trust()
    seen: list[Tensor] = []

    with _teaching(proxy, offset, private, energy) as (teacher, features):
        seeds = replace(epochs, seed=derive(epochs.seed, "unlabelled")).seeds()
        unlabelled = site.samples.get("unlabelled")
        extras = unlabelled.epochs(site.training, seeds, teacher) if unlabelled else None

        def compare(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
            """The private model's outputs, the proxy's, and the gate's weights."""
            outputs = private(batch.inputs)
            theirs = View(*batch.teacher_outputs.tensor_split([outputs.shape[1]], dim=1))
            ours = View(outputs.detach(), features.pop().detach() if features else None)
            seen.append(_weights(gate, energy, trust, site, ours, theirs))
            return outputs, theirs.outputs, seen[-1]

        def loss(batch: Batch) -> Tensor:
            p, q, weights = compare(batch)
            total = (1 - trust.noise) * site.label_loss(p, batch.targets).mean()
            total = total + gate.lambda_kd * gated_distance(p, q, weights, site.task, gate.temperature)
            if extras:
                total = total + gate.lambda_kd * gated_distance(*compare(next(extras)), site.task, gate.temperature)
            return total

        site.metrics["train-loss"] = fit([private], site.train, loss, epochs, teacher=teacher)
    weights = torch.cat(seen).sort().values
    low, high = weights[len(weights) // 10], weights[len(weights) * 9 // 10]
    site.metrics.update({"gate-mean": float(weights.mean()), "gate-low": float(low), "gate-high": float(high)})


def _learns(gate: Gate) -> bool:
    return gate.trust == "learned" and gate.constant is None


def _trust(private: Learner, proxy: nn.Module, offset: Tensor | float, site: SiteRound) -> Trust:
    """From the validation rows. The last fit of a cross-validation has none, and goes by its folds."""
    if "validation" not in site.samples:
        return Trust(*map(fmean, zip(*site.trusts, strict=True)))
    ours, theirs = private.frozen(), private.engine.frozen(proxy)
    # In one pass, since a user's loader may shuffle.
    outputs, targets = outputs_on(site.validation, lambda x: torch.stack([theirs(x) + offset, ours(x)], 1))
    trust = learn_trust(site.task, outputs[:, 1], outputs[:, 0], targets)
    site.trusts.append(trust)
    site.metrics[WRONG_LABELS] = trust.noise * (1 - 1 / outputs.shape[2])
    return trust


def gate_on(config: GateConfig, site: SiteRound, private: Tensor, proxy: Tensor) -> Tensor:
    """The weights for the training and validation rows as one batch, from the two models' held-out outputs."""
    targets = torch.cat([site.samples[split].targets for split in ("train", "validation") if split in site.samples])
    trust = learn_trust(site.task, private, proxy, targets) if _learns(config.gate) else Trust()
    return _weights(config.gate, energy_of(config), trust, site, View(private), View(proxy))


def energy_of(config: GateConfig) -> Energy:
    energy: Energy = resolve(ENERGIES.get(config.gate.energy, config.gate.energy), config.code_dir)
    return energy


def _weights(gate: Gate, energy: Energy, trust: Trust, site: SiteRound, private: View, proxy: View) -> Tensor:
    shape = (len(private.outputs),)
    if gate.constant is not None:
        return private.outputs.new_full(shape, gate.constant)
    energies = energy(site.task, private, proxy)
    if energies.shape != shape:
        raise ModelError(f"{gate.energy} gives energies of shape {tuple(energies.shape)} where the batch needs {shape}")
    # Where labels are wrong, a disagreement is no sign that the proxy is.
    return trust.level * gate_weights(energies, 0 if trust.noise else gate.beta)


@contextmanager
def _teaching(
    proxy: nn.Module, offset: Tensor | float, private: Learner, energy: Energy
) -> Iterator[tuple[Teacher, list[Tensor]]]:
    """The frozen proxy, with its features beside its outputs if the energy uses them; and the private model's."""
    frozen = private.engine.frozen(proxy)

    def record(model: nn.Module) -> AbstractContextManager[list[Tensor]]:
        return recording_features(model) if getattr(energy, "uses_features", False) else nullcontext([])

    with record(proxy) as proxy_features, record(private.model) as private_features:

        def teacher(inputs: Tensor) -> Tensor:
            proxy_features.clear()
            outputs = frozen(inputs) + offset
            return torch.cat([outputs, torch.cat(proxy_features)], dim=1) if proxy_features else outputs

        yield teacher, private_features
