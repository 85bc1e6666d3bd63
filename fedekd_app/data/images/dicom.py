"""One DICOM file as a viewer would show it. pydicom decodes and rescales; highdicom applies windows and tables."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedekd_app.errors import DataError

if TYPE_CHECKING:
    from pydicom import Dataset

_MARK = slice(128, 132)
_OLD_STARTS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")  # the first tag's group, in a file with no preamble
_FRAME_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_PIXEL_MACROS = ("PixelValueTransformationSequence", "FrameVOILUTSequence")

Window = tuple[float, float] | None


def is_dicom(path: Path, start: bytes) -> bool:
    return start[_MARK] == b"DICM" or start.startswith(_OLD_STARTS) or path.suffix.lower() == ".dcm"


def open_dicom(path: Path) -> "Dataset | None":
    """None for a DICOM object that is no image, such as a report."""
    try:
        import highdicom  # noqa: F401 (so that its absence is found here)
        import pydicom
        from pydicom import uid
    except ImportError:
        raise DataError(f"{path} is DICOM, which needs the dicom extra: install fedekd[dicom]") from None
    dataset = pydicom.dcmread(path, defer_size="1 MB", force=True)
    kind = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    if "Rows" not in dataset:
        if kind and "Image Storage" not in kind.name:
            return None
        raise ValueError("it is not DICOM, or is cut short")
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return dataset


def brightness(dataset: "Dataset", window: Window) -> np.ndarray:
    """From 0 to 1: by the site's window, else the file's table or window, else from darkest to brightest."""
    from pydicom.pixels.processing import apply_color_lut, apply_modality_lut

    stored, kind = dataset.pixel_array, dataset.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = apply_color_lut(stored, dataset)[..., :3]
        return windowed(colours, (0, np.iinfo(colours.dtype).max))
    if stored.ndim == 3:
        return windowed(stored, (0, 2**dataset.BitsStored - 1))
    for groups in filter(None, map(dataset.get, _FRAME_GROUPS)):  # an enhanced image keeps its pipeline in these
        for macro in filter(None, map(groups[0].get, _PIXEL_MACROS)):
            dataset.update(macro[0])
    dataset.RescaleSlope = dataset.get("RescaleSlope") or 1
    dataset.RescaleIntercept = dataset.get("RescaleIntercept") or 0
    values, padding = apply_modality_lut(stored, dataset), _padding(dataset, stored)
    shares = None if window else _as_the_file_says(dataset, values)
    if shares is None:
        shown = values if padding.all() else values[~padding]
        shares = windowed(values, window or (float(shown.min()), float(shown.max())))
    inverse = kind == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    return np.where(padding, 0, 1 - shares if inverse else shares)


def _padding(dataset: "Dataset", stored: np.ndarray) -> np.ndarray:
    """The pixels outside the scanned field."""
    limits = [dataset.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    # Writers mix up the signed and the unsigned form of these tags.
    ends = np.array([limit for limit in limits if isinstance(limit, int)], np.int64)
    ends = ends.astype(stored.dtype) if stored.itemsize == 2 else ends
    return (ends.min() <= stored) & (stored <= ends.max()) if len(ends) else np.zeros(stored.shape, bool)


def _as_the_file_says(dataset: "Dataset", values: np.ndarray) -> np.ndarray | None:
    from highdicom.pixels import apply_lut, apply_voi_window

    if tables := dataset.get("VOILUTSequence"):
        (entries, first, bits), table = tables[0].LUTDescriptor, tables[0].LUTData
        if isinstance(table, bytes):
            order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
            table = np.frombuffer(table, f"{order}u{len(table) // (entries or 2**16)}")
        return apply_lut(np.rint(values).astype(np.int64), np.asarray(table) / (2**bits - 1), first).clip(0, 1)
    if not dataset.get("WindowWidth") or dataset.get("WindowCenter") is None:
        return None
    centre, width = (float(np.ravel(value)[0]) for value in (dataset.WindowCenter, dataset.WindowWidth))
    function = dataset.get("VOILUTFunction") or "LINEAR"
    if width <= 0:
        return None
    with np.errstate(over="ignore"):
        return apply_voi_window(
            values, centre, width, "LINEAR_EXACT" if function == "LINEAR" and width <= 1 else function
        )


def windowed(values: np.ndarray, window: tuple[float, float]) -> np.ndarray:
    black, white = window
    return ((values.astype(np.float32) - black) / ((white - black) or 1)).clip(0, 1)
