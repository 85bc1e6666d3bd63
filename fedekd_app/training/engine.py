"""Where, and in what precision, models run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from fedekd_app.config.sections import Runtime
from fedekd_app.errors import DeviceError
from fedekd_app.invocation import call
from fedekd_app.training.generators import seeded_beyond_torch

# Input values in one slice of inference. On a CPU, a slice's activations should stay in the cache.
_SLICE_VALUES = {"cpu": 50_000, "cuda": 8_000_000, "mps": 2_000_000}
_OTHER_WHEEL = "docs/reference/speed.md says which PyTorch wheel suits an older card or driver"

log = logging.getLogger("fedekd.site")


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")  # an older torch has neither, and keeps to float32
    return device.type == "cpu" and any(getattr(torch.cpu, name, bool)() for name in probes)


def device_named(name: str) -> torch.device:
    """A device that this PyTorch can really run on."""
    if name == "mps" and not torch.backends.mps.is_available():
        raise DeviceError('runtime.device is "mps", but PyTorch finds no Apple GPU here')
    if name in ("cpu", "mps"):
        return torch.device(name)
    device = torch.device(name.replace("auto", "cuda"))
    if not (lack := _cuda_lack(device.index or 0)):
        return device
    if name != "auto":
        raise DeviceError(f'runtime.device is "{name}", but {lack}')
    if torch.cuda.device_count():
        _warn_once(f"the CPU is used, since {lack}")
    return torch.device("cpu")


def _cuda_lack(index: int) -> str | None:
    if index >= (count := torch.cuda.device_count()):
        return f"PyTorch finds {f'only {count} CUDA device(s)' if count else 'no CUDA device'} here"
    if not torch.cuda.is_available():
        return f"this PyTorch is built for CUDA {torch.version.cuda}, which the driver cannot run: {_OTHER_WHEEL}"
    major, minor = torch.cuda.get_device_capability(index)
    built = [int(digits) for name in torch.cuda.get_arch_list() if (digits := name.removeprefix("sm_")).isdigit()]
    if 10 * major + minor < min(built, default=0):
        return f"the GPU is sm_{major}{minor}, and this PyTorch needs sm_{min(built)} or later: {_OTHER_WHEEL}"
    return None


@cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Unless told not to, cuDNN keeps only 10 bits of a float32's 23."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


@dataclass(frozen=True)
class Engine:
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    precision: str = "float32"
    compiled: bool = False

    @classmethod
    def resolve(cls, runtime: Runtime, *, images: bool) -> "Engine":
        """Left to us, only images get a GPU and bfloat16: a table's models are too small to gain from either."""
        device = device_named("cpu" if runtime.device == "auto" and not images else runtime.device)
        if runtime.precision == "bfloat16" and not _has_bfloat16(device):
            _warn_once(f'this {device.type} has no bfloat16, which can make training ten times slower than "float32"')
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
            return call(model, inputs).float()

    def frozen(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        """The model as a function, in evaluation mode and with no gradient. Slices shrink until they fit a GPU."""
        model.eval()
        most = _SLICE_VALUES[self.device.type]

        @torch.no_grad()
        def outputs(inputs: Tensor) -> Tensor:
            nonlocal most
            rows = min(max(4, _SLICE_VALUES[self.device.type] // inputs[:1].numel()), most)
            while True:
                try:
                    with self.arithmetic():
                        return torch.cat([self.run(model, part) for part in inputs.split(rows)])
                except torch.cuda.OutOfMemoryError:
                    if (rows := min(rows, len(inputs)) // 2) == 0:
                        raise
                    most = rows

        return outputs

    def arithmetic(self) -> AbstractContextManager[None]:
        return _without_tf32() if self.device.type == "cuda" and self.precision == "float32" else nullcontext()

    def exact(self) -> "Engine":
        return Engine(self.device)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed the global generators, which dropout and initialisation use, and then put them back."""
        gpu = self.device.type != "cpu"
        forked = torch.random.fork_rng([self.device] if gpu else [], device_type=self.device.type if gpu else "cuda")
        with forked, seeded_beyond_torch(seed):
            torch.default_generator.manual_seed(seed)
            if gpu:
                state = torch.Generator(self.device).manual_seed(seed).get_state()
                torch.get_device_module(self.device).set_rng_state(state, self.device)
            yield
