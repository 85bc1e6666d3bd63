"""A vision model of Hugging Face's transformers: the pixels that it expects, and which of its outputs are features."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fedekd_app.errors import ModelError
from fedekd_app.models import depths, hub
from fedekd_app.storage.tensorfile import Tensors

Pooling = Literal["pooled output", "class token", "mean over positions"]
_CLASS_TOKENS = ("cls_token", "class_embedding")
_WIDTHS = ("hidden_size", "hidden_sizes", "embed_dim", "embed_dims")
_MASKING = ("vit_mae",)
_COLOUR = (255, 100, 20)


@dataclass(frozen=True)
class Preprocessing:
    """What a model's image processor does to pixels from 0 to 1."""

    size: tuple[int, int]
    #: If not, the size is only the one that the model was trained at.
    resizes: bool
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    bgr: bool

    @classmethod
    def of(cls, name: str, config: dict[str, Any], folder: Path) -> "Preprocessing":
        """Read from the processor itself, which knows its defaults, and then held against what it makes of an image."""
        transformers = _transformers(name)
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            vision = config.get("vision_config", config)
            resizes, channels = bool(processor.do_resize or processor.do_center_crop), vision.get("num_channels", 3)
            colour = torch.tensor(_COLOUR[:channels], dtype=torch.uint8).reshape(-1, 1, 1)
            sides = torch.tensor(512 if resizes else vision.get("image_size", 224)).expand(2).tolist()
            made = processor(colour.repeat(1, *sides), input_data_format="channels_first", return_tensors="pt")
            mean, deviation = _normalisation(processor, channels)
        except Exception as error:  # the library has many kinds
            cause = " ".join(str(error).split())[:300]
            raise ModelError(f"cannot use {name}'s preprocessor_config.json: {cause}") from error
        bgr, pixels = bool(getattr(processor, "do_flip_channel_order", False)), made.get("pixel_values")
        ours = (colour.flatten() / 255 - mean) / deviation
        if pixels is None or pixels.shape[:-2] != (1, channels):
            raise _unknown(name, "its processor does not give one picture for one image")
        _, _, height, width = pixels.shape
        centre = pixels[0, :, height // 2, width // 2].double()
        if not torch.allclose(centre.flip(0) if bgr else centre, ours, rtol=1e-3, atol=1e-3):
            raise _unknown(name, "its processor does more to an image than resize, rescale and normalise it")
        return cls((height, width), resizes, tuple(mean.tolist()), tuple(deviation.tolist()), bgr)


def _normalisation(processor: Any, channels: int) -> tuple[Tensor, Tensor]:
    """All of a processor's steps as one mean and deviation."""
    steps = [(0, 1 / (255 * (processor.rescale_factor if processor.do_rescale else 1)))]
    if processor.do_rescale and getattr(processor, "rescale_offset", False):
        steps.append((1, 1))
    if processor.do_normalize:
        steps.append((processor.image_mean, processor.image_std))
    if getattr(processor, "include_top", False):  # EfficientNet's
        steps.append((0, processor.image_std))
    mean, deviation = torch.zeros(channels, dtype=torch.float64), torch.ones(channels, dtype=torch.float64)
    for shift, scale in steps:
        mean = mean + deviation * torch.tensor(shift, dtype=torch.float64)
        deviation = deviation * torch.tensor(scale, dtype=torch.float64)
    return mean, deviation


class Network(nn.Module):
    """Normalised pixels to features, or to maps that are still to be averaged. If `deep`, earlier depths come first."""

    def __init__(
        self, name: str, config: dict[str, Any], tensors: Tensors, pooling: Pooling | None, *, deep: bool = False
    ) -> None:
        """A card of release 0.2 has no `pooling`: it takes the pooled output, or else the hidden state's first."""
        super().__init__()
        transformers = _transformers(name)
        settings = transformers.AutoConfig.for_model(**config)
        kind = transformers.MODEL_MAPPING[type(settings)]
        # Some leave their pooler out unless asked, even where the weights have one.
        asked = pooling == "pooled output" and "add_pooling_layer" in inspect.signature(kind).parameters
        model, loading = kind.from_pretrained(
            None,
            config=settings,
            state_dict=tensors,
            dtype=torch.float32,
            output_loading_info=True,
            **({"add_pooling_layer": True} if asked else {}),
        )
        missing = sorted(loading["missing_keys"])
        if lacking := [key for key in missing if "pooler" not in key]:
            raise ValueError(f"{len(lacking)} weights are missing, such as {lacking[0]}")
        self.model, self.pooling, self.has_pooler = getattr(model, "vision_model", model), pooling, not missing
        self.deep = deep
        self.takes = set(inspect.signature(self.model.forward).parameters)
        self.masks = settings.model_type in _MASKING
        if self.masks:  # a masked autoencoder is to see every patch
            self.model.config.mask_ratio = 0.0

    def outputs(self, pixels: Tensor) -> Any:
        options: dict[str, Any] = dict.fromkeys(self.takes & {"interpolate_pos_encoding"}, True)
        if self.masks:  # it sorts the patches by this noise
            side = self.model.config.patch_size
            patches = (pixels.shape[2] // side) * (pixels.shape[3] // side)
            options["noise"] = torch.arange(patches, device=pixels.device).float().expand(pixels.shape[0], -1)
        return self.model(pixel_values=pixels, return_dict=True, output_hidden_states=self.deep, **options)

    def forward(self, pixels: Tensor) -> Tensor | list[Tensor]:
        outputs = self.outputs(pixels)
        if self.pooling in ("pooled output", None) and self.has_pooler and "pooler_output" in outputs:
            features: Tensor = outputs.pooler_output
        elif self.pooling == "mean over positions":
            states: Tensor = outputs.last_hidden_state
            features = states.mean(1) if states.dim() == 3 else states
        elif self.pooling == "class token":  # CvT gives it apart from its maps
            features = outputs.get("cls_token_value", outputs.last_hidden_state)[:, 0]
        else:
            features = outputs.last_hidden_state[:, 0]
        return [*depths.earlier(outputs.get("hidden_states", ())), features] if self.deep else features

    def find_pooling(self, name: str, pixels: Tensor) -> Pooling:
        """The first kind of features that this model has. `pixels` are one image."""
        config = self.model.config
        if self.model.main_input_name != "pixel_values" or getattr(config, "is_encoder_decoder", False):
            raise _unknown(name, f"{config.model_type} is not an encoder of images alone")
        with torch.no_grad():
            outputs, again = self.outputs(pixels), self.outputs(pixels)
        if not torch.allclose(outputs[0], again[0], atol=1e-4, equal_nan=True):
            raise _unknown(name, "it gives other outputs each time")
        pooled, states = outputs.get("pooler_output"), outputs.get("last_hidden_state")
        if self.has_pooler and pooled is not None:
            if pooled.numel() != pooled.shape[1]:
                raise _unknown(name, f"its pooled output for one image has the shape {list(pooled.shape)}")
            return "pooled output"
        if "cls_token_value" in outputs:
            return "class token"
        if states is None:
            raise _unknown(name, "it gives neither a pooled output nor a last hidden state")
        # Which axis holds the features is told by the width that its settings give.
        widths = {torch.tensor(width).flatten()[-1].item() for key in _WIDTHS if (width := getattr(config, key, None))}
        if len(states) != 1 or states.dim() not in (3, 4) or states.shape[2 if states.dim() == 3 else 1] not in widths:
            raise _unknown(name, f"its last hidden state for one image has the shape {list(states.shape)}")
        has_token = any(key.endswith(_CLASS_TOKENS) for key, _ in self.model.named_parameters())
        return "class token" if has_token and states.dim() == 3 else "mean over positions"


def _transformers(name: str) -> Any:
    transformers = hub.library("transformers", name)
    transformers.logging.set_verbosity_error()  # it would list the classifier's weights, which go unused
    transformers.logging.disable_progress_bar()
    return transformers


def _unknown(name: str, why: str) -> ModelError:
    return ModelError(f"cannot tell what the features of {name!r} are: {why}. Wrap it in a module:factory of your own")
