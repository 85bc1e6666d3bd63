import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from support import class_folders

from fedekd_app.config.loading import cache_dir
from fedekd_app.config.site import Site
from fedekd_app.data.images import image_files
from fedekd_app.data.images.pictures import examine
from fedekd_app.data.sources import read_labelled
from fedekd_app.errors import DataError
from fedekd_app.tasks.classification import Classification

TASK = Classification(classes=("a", "b", "c"), image=(1, 8, 8))
PICTURE = np.kron([[0, 80, 160], [240, 40, 120]], np.ones((8, 8))).astype(np.uint8)


def read(path, task=TASK, **site):
    return read_labelled(path, task, Site(**site), cache_dir())


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("RGB", "png"), ("RGBA", "png"), ("LA", "png"), ("P", "png"), ("16", "png"), ("16", "tif"),
     ("RGB", "TIFF"), ("CMYK", "jpg"), ("rotated", "JPEG"), ("rotated", "tif"), ("rotated", "png")],
)  # fmt: skip
def test_every_kind_of_image_gives_the_same_pixels(mode, suffix, channels, tmp_path):
    path, image, exif = tmp_path / f"x.{suffix}", Image.fromarray(PICTURE), Image.Exif()
    if mode == "rotated":
        exif[0x0112] = 6
        image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    else:
        (Image.fromarray(PICTURE.astype(np.uint16) * 257) if mode == "16" else image.convert(mode)).save(path)
    pixels = examine(path, (channels, 16, 24)).pixels
    assert pixels.shape == (16, 24, channels)
    assert np.abs(pixels.astype(int) - PICTURE[..., None]).max() <= 2


def test_sixteen_bits_are_scaled_and_can_be_windowed(tmp_path):
    Image.fromarray(np.array([[0, 256], [32768, 65535]], np.uint16)).save(tmp_path / "x.png")
    assert examine(tmp_path / "x.png", (1, 2, 2)).pixels.ravel().tolist() == [0, 1, 128, 255]
    assert examine(tmp_path / "x.png", (1, 2, 2), (0, 4095)).pixels.ravel().tolist() == [0, 16, 255, 255]


def test_a_tiff_whose_zero_is_white_is_not_read_as_a_negative(tmp_path):
    Image.fromarray(np.array([[0, 65535]], np.uint16)).save(tmp_path / "x.tif", tiffinfo={262: 0})
    assert examine(tmp_path / "x.tif", (1, 1, 2)).pixels.ravel().tolist() == [255, 0]


def png(path, bits, colour, row, transparent):
    """Pillow cannot write these."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header, pixels = struct.pack(">IIBBBBB", 2, 1, bits, colour, 0, 0, 0), zlib.compress(bytes.fromhex("00" + row))
    chunks = {b"IHDR": header, b"tRNS": bytes.fromhex(transparent), b"IDAT": pixels, b"IEND": b""}
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks, chunks.values())))
    return path


@pytest.mark.parametrize(
    ("bits", "colour", "row", "transparent"),
    [(2, 0, "b0", "0003"), (4, 0, "af", "000f"), (8, 0, "aaff", "00ff"), (16, 0, "aaaaffff", "ffff"),
     (16, 2, "aaaa" * 3 + "fe01" * 3, "fe01" * 3)],
)  # fmt: skip
def test_a_transparent_colour_is_black_at_every_depth(bits, colour, row, transparent, tmp_path):
    assert examine(png(tmp_path / "x.png", bits, colour, row, transparent), (1, 1, 2)).pixels.ravel().tolist() == [
        170,
        0,
    ]


def test_an_image_past_the_limit_is_refused(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(DataError, match="over the limit of 80,000,000"):
        examine(tmp_path / "huge.png", (1, 8, 8))


def test_classes_match_by_name(tmp_path):
    lacking = class_folders(tmp_path / "lacking", "ac", 2)
    (lacking / "c").rename(lacking / "C")
    untidy = class_folders(tmp_path / "untidy", "ac", 2)
    for folder in ("b", ".ipynb_checkpoints", "lost+found"):
        (untidy / folder).mkdir()
    for stray in (".DS_Store", "a/Thumbs.db", "a/._a0.png", "README.txt"):
        (untidy / stray).write_text("x")
    assert read(lacking).targets.tolist() == read(untidy).targets.tolist() == [0, 0, 2, 2]
    with pytest.raises(DataError, match="x is not one of the task's classes"):
        read(class_folders(tmp_path / "extra", "ax", 2))


def test_an_unreadable_image_stops_the_run_unless_skipping_is_on(tmp_path, caplog):
    class_folders(tmp_path, "a", 10)
    rows = [f"a\\a{index}.png;{'abc'[index % 3]}" for index in range(10)]
    (tmp_path / "list.csv").write_text("\n".join(["Filename;Label", *rows]))
    (tmp_path / "a/a1.png").unlink()
    (tmp_path / "a/a4.png").write_bytes(b"")
    (tmp_path / "a/a7.png").write_bytes((tmp_path / "a/a7.png").read_bytes()[:80])
    with pytest.raises(DataError, match=r"a1\.png"):
        read(tmp_path / "list.csv")
    image_files.log.addHandler(caplog.handler)
    pool = read(tmp_path / "list.csv", skip_unreadable=True)
    assert pool.targets.tolist() == [0, 2, 0, 2, 0, 2, 0] and len(pool.inputs) == 7
    assert np.array_equal(pool.inputs[-1], examine(tmp_path / "a/a9.png", TASK.image).pixels)
    assert "7 of 10 images are used" in caplog.text


def test_images_are_decoded_once_until_a_file_changes(tmp_path, monkeypatch):
    first = read(class_folders(tmp_path, "a", 3))
    with monkeypatch.context() as patch:
        patch.setattr(image_files, "examine", None)
        assert read(tmp_path).inputs.filename == read(tmp_path / "a" / "..").inputs.filename == first.inputs.filename
    Image.new("L", (12, 12), 255).save(tmp_path / "a/a0.png")
    assert read(tmp_path).inputs[0].min() == 255 > first.inputs[0].max()


def npz(path, images, labels):
    np.savez(path, train_images=images, train_labels=labels, test_images=images[:3], test_labels=labels[:3])
    return path


def test_an_npz_may_have_its_channels_first_and_its_labels_one_hot(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(4, 3, 8, 8), dtype=np.uint8)
    pool = read(npz(tmp_path / "x.npz", images, np.eye(3)[[2, 0, 1, 1]]), TASK.model_copy(update={"image": (3, 8, 8)}))
    assert np.array_equal(pool.inputs[:4], images.transpose(0, 2, 3, 1)) and pool.targets[:4].tolist() == [2, 0, 1, 1]


def test_an_npz_keeps_its_splits(tmp_path):
    pool = read(npz(tmp_path / "x.npz", np.zeros((33, 28, 28, 3), np.uint8), np.ones((33, 1), np.uint8)))
    assert pool.inputs.shape == (36, 8, 8, 1) and np.bincount(pool.splits).tolist() == [33, 0, 3]


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (np.zeros((8, 8, 8), np.uint8), np.zeros((8, 14)), "multi-label"),
        (np.zeros((8, 28, 28, 28), np.uint8), np.zeros(8), "3-D volumes"),
        (np.zeros((8, 8, 8)), np.zeros(8), "not uint8"),
        (np.zeros((8, 8, 8), np.uint8), np.full(8, 3), "label 3 is not an index"),
        (np.zeros((8, 8, 8), np.uint8), np.full(8, None), "cannot read"),
    ],
)
def test_an_unsuitable_npz_is_refused(images, labels, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        read(npz(tmp_path / "x.npz", images, labels))
