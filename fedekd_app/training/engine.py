"""Where, and in what precision, models run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedekd_app.config.sections import Runtime
from fedekd_app.errors import DeviceError

# Input values in one slice of inference. On a CPU, a slice's activations should stay in the cache.
_SLICE_VALUES = {"cpu": 50_000, "cuda": 8_000_000}


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


@dataclass(frozen=True)
class Engine:
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    precision: str = "float32"
    compiled: bool = False

    @classmethod
    def resolve(cls, runtime: Runtime, *, images: bool) -> "Engine":
        """Automatic precision is bfloat16 for images where the hardware has it; tables gain nothing from it."""
        cuda = runtime.device != "cpu" and torch.cuda.is_available()
        if runtime.device == "cuda" and not cuda:
            raise DeviceError('runtime.device is "cuda", but PyTorch finds no CUDA device here')
        device = torch.device("cuda" if cuda else "cpu")
        automatic = "bfloat16" if images and _has_bfloat16(device) else "float32"
        return cls(device, automatic if runtime.precision == "auto" else runtime.precision, runtime.compile)

    def place(self, model: nn.Module, *, channels_last: bool = True) -> nn.Module:
        model = model.to(self.device)
        if channels_last:
            for parameter in model.parameters():
                if parameter.dim() == 4:
                    parameter.data = parameter.data.to(memory_format=torch.channels_last)
        return model

    def run(self, model: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """The model's outputs as float32, a row a sample."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16"):
            return model(inputs).float().reshape(len(inputs), -1)

    def frozen(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        """The model as a function, in evaluation mode and with no gradient."""
        model.eval()

        @torch.no_grad()
        def outputs(inputs: Tensor) -> Tensor:
            rows = max(4, _SLICE_VALUES[self.device.type] // inputs[0].numel())
            return torch.cat([self.run(model, part) for part in inputs.split(rows)])

        return outputs

    def exact(self) -> "Engine":
        return Engine(self.device)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed torch's global generators, which dropout and initialisation use, and then put them back."""
        cuda = self.device.type == "cuda"
        with torch.random.fork_rng(devices=[self.device] if cuda else []):
            torch.default_generator.manual_seed(seed)
            if cuda:
                torch.cuda.manual_seed(seed)
            yield
