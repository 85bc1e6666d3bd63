"""Tiny models of many architectures give the features that transformers itself makes of an image."""

import pytest
import torch

from fedekd_app.errors import ModelError
from fedekd_app.models import encoders, huggingface

pytestmark = pytest.mark.slow
SIDE = 64
SQUARE = {"height": SIDE, "width": SIDE}
TOKENS = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "image_size": SIDE,
}
TOKENS |= {"patch_size": 16}
STAGES = {"hidden_sizes": [4, 8, 12, 24], "depths": [1] * 4}
PYRAMID = STAGES | {"num_attention_heads": [1] * 4, "image_size": SIDE}
WINDOWS = {"embed_dim": 12, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4, "image_size": SIDE}
CVT = {"embed_dim": [4, 8, 24], "depth": [1, 2, 3], "num_heads": [1, 1, 1]}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
POOLED, TOKEN, MEAN = "pooled output", "class token", "mean over positions"


def classifiers_input(model, pixels):
    seen = []
    last = [part for part in model.classifier.modules() if isinstance(part, torch.nn.Linear)][-1]
    last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(pixels)
    return seen[0]


def pooled(model, pixels):
    return getattr(model, "vision_model", model)(pixels).pooler_output


def first_token(model, pixels):
    return model.base_model(pixels).last_hidden_state[:, 0]


def mean_token(model, pixels):
    return model.base_model(pixels).last_hidden_state.mean(1)


def mean_of_maps(model, pixels):
    return model.base_model(pixels).last_hidden_state.mean((2, 3))


def unmasked(model, pixels):
    model.config.mask_ratio = 0.0
    return first_token(model, pixels)


# The class that the weights were saved from, its settings, its processor, the pooling, and the reference.
ARCHITECTURES = [
    ("ViTForImageClassification", TOKENS, "ViT", TOKEN, classifiers_input),
    ("ViTModel", TOKENS, "ViT", POOLED, pooled),
    ("DeiTForImageClassification", TOKENS, "DeiT", TOKEN, classifiers_input),
    ("BeitForImageClassification", TOKENS, "Beit", POOLED, classifiers_input),
    ("BeitForMaskedImageModeling", TOKENS, "Beit", TOKEN, first_token),
    ("Data2VecVisionForImageClassification", TOKENS, "Beit", POOLED, classifiers_input),
    ("Dinov2Model", TOKENS, "Bit", POOLED, pooled),
    ("Dinov2WithRegistersModel", TOKENS, "Bit", POOLED, pooled),
    ("DINOv3ViTModel", TOKENS, "DINOv3ViT", POOLED, pooled),
    ("ViTMSNForImageClassification", TOKENS, "ViT", TOKEN, classifiers_input),
    (
        "ViTMAEForPreTraining",
        TOKENS | {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1},
        "ViT",
        TOKEN,
        unmasked,
    ),
    ("IJepaForImageClassification", TOKENS, "ViT", MEAN, classifiers_input),
    ("IJepaModel", TOKENS, "ViT", MEAN, mean_token),
    ("CLIPVisionModel", TOKENS, "CLIP", POOLED, pooled),
    ("CLIPModel", {"vision_config": TOKENS, "text_config": TEXT}, "CLIP", POOLED, pooled),
    ("SiglipVisionModel", TOKENS, "Siglip", POOLED, pooled),
    ("SiglipVisionModel", TOKENS | {"vision_use_head": False}, "Siglip", MEAN, mean_token),
    ("SiglipModel", {"vision_config": TOKENS, "text_config": TEXT}, "Siglip", POOLED, pooled),
    ("SwinForImageClassification", WINDOWS, "ViT", POOLED, classifiers_input),
    ("Swinv2ForImageClassification", WINDOWS, "ViT", POOLED, classifiers_input),
    ("ConvNextForImageClassification", STAGES, "ConvNext", POOLED, classifiers_input),
    ("ConvNextV2ForImageClassification", STAGES, "ConvNext", POOLED, classifiers_input),
    ("ResNetForImageClassification", STAGES | {"layer_type": "basic"}, "ConvNext", POOLED, classifiers_input),
    ("RegNetForImageClassification", STAGES | {"groups_width": 4}, "ConvNext", POOLED, classifiers_input),
    ("MobileNetV2ForImageClassification", {"depth_multiplier": 0.1}, "MobileNetV2", POOLED, classifiers_input),
    ("MobileViTForImageClassification", {"hidden_sizes": [8, 8, 8]}, "MobileViT", POOLED, classifiers_input),
    (
        "EfficientNetForImageClassification",
        {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
        "EfficientNet",
        POOLED,
        classifiers_input,
    ),
    ("PvtForImageClassification", PYRAMID, "Pvt", TOKEN, classifiers_input),
    ("PvtV2ForImageClassification", PYRAMID, "Pvt", MEAN, classifiers_input),
    ("CvtModel", CVT, "ConvNext", TOKEN, lambda model, pixels: model(pixels).cls_token_value[:, 0]),
    ("CvtModel", CVT | {"cls_token": [False] * 3}, "ConvNext", MEAN, mean_of_maps),
    ("SegformerForImageClassification", PYRAMID, "Segformer", MEAN, classifiers_input),
    ("SegformerForImageClassification", PYRAMID | {"reshape_last_stage": False}, "Segformer", MEAN, classifiers_input),
    ("SegformerForSemanticSegmentation", PYRAMID, "Segformer", MEAN, mean_of_maps),
    ("PoolFormerForImageClassification", STAGES, "PoolFormer", MEAN, mean_of_maps),
    ("SwiftFormerModel", {"embed_dims": [4, 8, 12, 24], "depths": [1] * 4}, "ViT", MEAN, mean_of_maps),
    (
        "HieraForImageClassification",
        {"embed_dim": 4, "depths": [1] * 4, "image_size": [SIDE] * 2},
        "Bit",
        POOLED,
        classifiers_input,
    ),
]


def published(folder, kind, settings, processor="ViT", **switches):
    """A model and its processor, as their folder on a hub would hold them."""
    import transformers

    torch.manual_seed(0)
    model = (kind := getattr(transformers, kind))(kind.config_class(**settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():  # fresh ones are so small that every image looks the same
            weight.normal_(0, (len(weight) / max(1, weight.numel())) ** 0.5) if weight.dim() > 1 else weight.normal_(
                "weight" in name, 0.2
            )
        for norm in (norms := [part for part in model.modules() if isinstance(part, torch.nn.BatchNorm2d)]):
            norm.momentum = 1.0
        if norms:
            model(images() / 128 - 1)
    model.save_pretrained(folder)
    kind = getattr(transformers, f"{processor}ImageProcessor")
    size = dict.fromkeys(kind.size, SIDE)
    processor = kind(**{"size": size, "crop_size": SQUARE} | switches)
    processor.save_pretrained(folder)
    return model.eval(), processor


def images(side=SIDE, channels=3):
    blocks = torch.randint(256, (8, channels, 8, 8), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    return torch.nn.functional.interpolate(blocks, side)


def encoded(folder, pictures, version=None):
    card, tensors = encoders.fetch("hf/tiny/model", tuple(pictures.shape[1:]), folder, None, version)
    return card, encoders.build(card, tensors, None)((pictures / 255 - 0.5) / 0.25)


def scaled(features):
    return features / features.square().mean(1, keepdim=True).sqrt()


def assert_same(found, expected):
    expected = scaled(expected.detach())
    assert (expected[0] - expected[1]).abs().max() > 2e-3, "these images must differ"
    assert found.shape == expected.shape and (found - expected).abs().max() < 2e-4


@pytest.mark.parametrize(
    ("kind", "settings", "processor", "pooling", "reference"), ARCHITECTURES, ids=[row[0] for row in ARCHITECTURES]
)
def test_an_architecture_gives_its_own_features(kind, settings, processor, pooling, reference, tmp_path):
    model, processor = published(tmp_path, kind, settings, processor)
    assert encoders.own_image("hf/tiny/model", tmp_path) == (3, SIDE, SIDE)
    card, found = encoded(tmp_path, images())
    pixels = processor(images(), do_resize=False, return_tensors="pt").pixel_values
    assert card.pooling == pooling
    assert_same(found, reference(model, pixels))
    deep = encoded(tmp_path, images()[:2], 3)[0]
    assert deep.width == len(deep.centre) > card.width


@pytest.mark.parametrize(
    ("processor", "switches", "side"),
    [
        ("ViT", {"do_normalize": False}, SIDE),
        ("ViT", {"do_normalize": False, "image_mean": None, "image_std": None}, SIDE),
        ("ViT", {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]}, SIDE),
        ("ViT", {"do_rescale": False, "do_normalize": False}, SIDE),
        ("ViT", {"rescale_factor": 1 / 100, "image_mean": 0.4, "image_std": 0.2}, SIDE),
        ("ViT", {"do_resize": False, "size": {"height": 96, "width": 96}}, 32),
        ("DeiT", {"do_center_crop": False, "crop_size": {"height": 32, "width": 32}}, SIDE),
        ("DeiT", {"do_resize": False, "size": {"height": 96, "width": 96}}, SIDE),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}, SIDE),
        ("MobileViT", {"do_flip_channel_order": False}, SIDE),
    ],
)
def test_a_processors_switches_are_heeded(processor, switches, side, tmp_path):
    model, processor = published(tmp_path, "Dinov2Model", TOKENS, processor, **switches)
    assert encoders.own_image("hf/tiny/model", tmp_path) == (3, SIDE, SIDE)
    pixels = processor(images(side), return_tensors="pt").pixel_values
    assert_same(encoded(tmp_path, images(side))[1], pooled(model, pixels.float()))


def test_a_network_for_grey_images_gets_one_channel(tmp_path):
    grey = {"image_mean": [0.3], "image_std": [0.1]}
    model, processor = published(tmp_path, "Dinov2Model", TOKENS | {"num_channels": 1}, **grey)
    assert encoders.own_image("hf/tiny/model", tmp_path) == (1, SIDE, SIDE)
    pixels = processor(images(channels=1), return_tensors="pt").pixel_values
    assert_same(encoded(tmp_path, images(channels=1))[1], pooled(model, pixels))


def test_a_masked_autoencoder_sees_every_patch_in_order_at_any_size(tmp_path):
    model, _ = published(tmp_path, "ViTMAEModel", TOKENS)
    first, second = (encoded(tmp_path, images(96))[1] for _ in range(2))
    model.config.mask_ratio = 0.0
    assert torch.equal(first, second)
    assert_same(first, model(images(96) / 127.5 - 1, interpolate_pos_encoding=True).last_hidden_state[:, 0])


@pytest.mark.parametrize(
    ("kind", "settings", "processor", "cause"),
    [
        ("BertModel", TEXT, "ViT", "not an encoder of images"),
        ("SamVisionModel", TOKENS | {"mlp_dim": 8, "output_channels": 6}, "ViT", r"has the shape \[1, 6, 4, 4\]"),
        ("ViTModel", TOKENS, "LlavaNext", "does not give one picture"),
        ("ViTMAEModel", TOKENS, "ViT", "other outputs each time"),
    ],
)
def test_features_that_cannot_be_told_are_refused(kind, settings, processor, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface, "_MASKING", ())  # as with a model that masks, and that we do not know of
    published(tmp_path, kind, settings, processor)
    with pytest.raises(ModelError, match=f"cannot tell what the features of 'hf/tiny/model' are: .*{cause}"):
        encoded(tmp_path, images())


def test_a_processor_that_does_more_than_we_do_is_refused(tmp_path, monkeypatch):
    _, processor = published(tmp_path, "ViTModel", TOKENS)
    monkeypatch.setattr(type(processor), "rescale_and_normalize", lambda _, pictures, *__: (pictures / 255).sqrt())
    with pytest.raises(ModelError, match="does more to an image"):
        encoded(tmp_path, images())
