"""One image file, of any supported kind, as H×W×C bytes. Training and prediction both come through here."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedekd_app.data.images import dicom
from fedekd_app.data.images.dicom import Window, windowed
from fedekd_app.errors import DataError

MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF")
_DARK = 32  # 12-bit values read as 16-bit reach only 16

Shape = tuple[int, int, int]


class UnreadableError(DataError):
    """The file itself is at fault, so a site may choose to skip it."""


class NoImageError(UnreadableError):
    """A sound DICOM file of another kind, which exports put among the images."""


@dataclass(frozen=True)
class Picture:
    pixels: np.ndarray
    #: Before resizing, it had just two colours, as a segmentation mask has.
    two_valued: bool = False
    #: DICOM's PatientID.
    patient: str = ""


def blank(pixels: np.ndarray) -> bool:
    return bool(pixels.max() < _DARK or pixels.min() > 255 - _DARK // 4)


def examine(path: Path, shape: Shape, window: Window = None) -> Picture:
    image, patient = open_picture(path, 4 * max(shape[1:]), window)
    return Picture(fit(image, shape), len(image.getcolors(2) or ()) == 2, patient)


def open_picture(path: Path, side: int, window: Window) -> tuple[Image.Image, str]:
    """The upright 8-bit image, perhaps shrunk to no less than `side`, and its patient."""
    try:
        with path.open("rb") as file:
            if dicom.is_dicom(path, file.read(132)):
                return _dicom(path, window)
            # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that lies on its side.
            with Image.open(file, formats=_FORMATS) as image:
                return _upright(path, image, side, window), ""
    except DataError:
        raise
    except UnidentifiedImageError:
        raise UnreadableError(f"cannot read the image {path}: it is not {', '.join(_FORMATS)} or DICOM") from None
    except Image.DecompressionBombError:
        raise DataError(f"{path} is over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # decoders raise many kinds
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise UnreadableError(f"cannot read the image {path}: {cause}") from None


def fit(image: Image.Image, shape: Shape) -> np.ndarray:
    """Transparent parts become black, and the whole picture is resized: nothing is cropped."""
    channels, height, width = shape
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    resized = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(resized).reshape(height, width, channels)


def _check_size(path: Path, pixels: int, frames: int) -> None:
    if pixels > MAX_PIXELS:
        raise DataError(f"{path} has {pixels:,} pixels, over the limit of {MAX_PIXELS:,}")
    if frames > 1:
        raise DataError(f"{path} holds {frames} frames; stacks and volumes are not supported")


def _upright(path: Path, image: Image.Image, side: int, window: Window) -> Image.Image:
    # A camera's JPEG may carry a preview as a second frame.
    _check_size(path, image.width * image.height, 1 if image.format == "MPO" else getattr(image, "n_frames", 1))
    packing = str(getattr(image, "tile", ""))
    if window and image.mode.startswith("RGB") and ";16" in packing:
        raise DataError(f"{path} is 16-bit colour, of which only the top 8 bits are read, so a window cannot apply")
    image.draft(None, (side, side))  # a large JPEG decodes many times faster at a fraction of its size
    white_is_zero = image.format == "TIFF" and image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0
    image = ImageOps.exif_transpose(image)
    transparent = image.info.get("transparency")
    if not image.mode.startswith(("I", "F")):
        # Pillow brings a PNG's pixels to 8 bits, but not the colour that it declares transparent.
        if transparent and image.mode == "RGB" and ";16" in packing:
            image.info["transparency"] = tuple(value >> 8 for value in transparent)
        elif transparent and image.mode == "L" and (bits := next((n for n in (2, 4) if f"L;{n}" in packing), 0)):
            image.info["transparency"] = transparent * 255 // (2**bits - 1)
        return image
    values = np.asarray(image)
    full = (0.0, 1.0 if image.mode == "F" else 65535.0)
    if not window and not full[0] <= values.min() <= values.max() <= full[1]:
        raise DataError(
            f"{path} has values from {values.min()} to {values.max()}: set the site's window = [black, white]"
        )
    shares = windowed(values, window or full)
    shares = 1 - shares if white_is_zero else shares  # Pillow inverts only 8 bits or fewer
    return _in_bytes(shares if transparent is None else np.where(values == transparent, 0, shares))


def _in_bytes(shares: np.ndarray) -> Image.Image:
    return Image.fromarray(np.rint(255 * shares).astype(np.uint8))


def _dicom(path: Path, window: Window) -> tuple[Image.Image, str]:
    dataset = dicom.open_dicom(path)
    if dataset is None:
        raise NoImageError(f"{path} is a DICOM file that holds no image")
    _check_size(path, dataset.Rows * dataset.Columns, int(dataset.get("NumberOfFrames") or 1))
    return _in_bytes(dicom.brightness(dataset, window)), str(dataset.get("PatientID") or "")
