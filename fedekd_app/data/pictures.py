"""One image file, of any supported kind, as H×W×C bytes. Training and prediction both come through here."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedekd_app.errors import DataError

MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF")
_DICOM_MARK = slice(128, 132)

Shape = tuple[int, int, int]
Window = tuple[float, float] | None


class UnreadableError(DataError):
    """The file itself is at fault, so a site may choose to skip it."""


def read_picture(path: Path, shape: Shape, window: Window = None) -> np.ndarray:
    try:
        with path.open("rb") as file:
            if file.read(_DICOM_MARK.stop)[_DICOM_MARK] == b"DICM" or path.suffix.lower() == ".dcm":
                return fit(_dicom(path, window), shape)
            # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that lies on its side.
            with Image.open(file, formats=_FORMATS) as image:
                return fit(_upright(path, image, shape, window), shape)
    except DataError:
        raise
    except UnidentifiedImageError:
        raise UnreadableError(f"cannot read the image {path}: it is not {', '.join(_FORMATS)} or DICOM") from None
    except Image.DecompressionBombError:
        raise DataError(f"{path} is over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # decoders raise many kinds
        raise UnreadableError(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from None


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


def _upright(path: Path, image: Image.Image, shape: Shape, window: Window) -> Image.Image:
    # A camera's JPEG may carry a preview as a second frame.
    _check_size(path, image.width * image.height, 1 if image.format == "MPO" else getattr(image, "n_frames", 1))
    if window and image.mode.startswith("RGB") and ";16" in str(getattr(image, "tile", "")):
        raise DataError(f"{path} is 16-bit colour, of which only the top 8 bits are read, so a window cannot apply")
    image.draft(None, (4 * max(shape[1:]),) * 2)  # a large JPEG decodes many times faster at a fraction of its size
    white_is_zero = image.format == "TIFF" and image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0
    image = ImageOps.exif_transpose(image)
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    full = (0.0, 1.0 if image.mode == "F" else 65535.0)
    if not window and not full[0] <= values.min() <= values.max() <= full[1]:
        raise DataError(
            f"{path} has values from {values.min()} to {values.max()}: set the site's window = [black, white]"
        )
    return _windowed(values, window or full, invert=white_is_zero)  # Pillow inverts only 8 bits or fewer


def _windowed(values: np.ndarray, window: tuple[float, float], *, invert: bool = False) -> Image.Image:
    black, white = window
    shares = ((values.astype(np.float32) - black) / ((white - black) or 1)).clip(0, 1)
    return Image.fromarray(np.rint(255 * (1 - shares if invert else shares)).astype(np.uint8))


def _dicom(path: Path, window: Window) -> Image.Image:
    """Windowed by the site's setting, else by the file's own, else from its darkest to its brightest value."""
    try:
        import pydicom
        from pydicom.pixels.processing import apply_color_lut, apply_modality_lut
    except ImportError:
        raise DataError(f"{path} is DICOM, which needs the dicom extra: install fedekd[dicom]") from None
    dataset = pydicom.dcmread(path, defer_size="1 MB")
    _check_size(path, dataset.Rows * dataset.Columns, int(dataset.get("NumberOfFrames") or 1))
    values, kind = dataset.pixel_array, dataset.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = apply_color_lut(values, dataset)
        return _windowed(colours, (0, np.iinfo(colours.dtype).max))
    if values.ndim == 3:
        return _windowed(values, (0, 2**dataset.BitsStored - 1))
    values = apply_modality_lut(values, dataset)
    if not window and dataset.get("WindowWidth") and dataset.get("WindowCenter") is not None:
        centre, width = (float(np.ravel(value)[0]) for value in (dataset.WindowCenter, dataset.WindowWidth))
        window = (centre - width / 2, centre + width / 2 - 1)
    return _windowed(values, window or (float(values.min()), float(values.max())), invert=kind == "MONOCHROME1")
