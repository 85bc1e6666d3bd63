import sys
import warnings
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom.encaps import encapsulate

from fedekd_app.config.loading import cache_dir
from fedekd_app.config.site import Site
from fedekd_app.data.images.pictures import examine
from fedekd_app.data.questions import collected_warnings
from fedekd_app.data.sources import read_labelled
from fedekd_app.errors import DataError
from fedekd_app.tasks.classification import Classification

STEPS = np.array([[0, 100, 200, 300, 400]])
EVEN = [0, 64, 128, 191, 255]


def item(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def image(values=STEPS, kind="MONOCHROME2", **tags):
    dataset = item(SOPClassUID=pydicom.uid.SecondaryCaptureImageStorage, SOPInstanceUID="1.2.3")
    dataset.set_pixel_data(values.astype(np.uint16), kind, 12, generate_instance_uid=False)
    dataset.update(tags)
    return dataset


def saved(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def table(entries, first, bits):
    lut = item()
    lut.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    lut.add_new("LUTData", "OW", np.array(entries, "<u2").tobytes())
    return [lut]


def padded(dataset, **values):
    for keyword, value in values.items():
        dataset.add_new(keyword, "US", value)
    return dataset


def enhanced(where):
    macros = item(
        PixelValueTransformationSequence=[item(RescaleSlope=2, RescaleIntercept=-400)],
        FrameVOILUTSequence=[item(WindowCenter=0, WindowWidth=400)],
    )
    return image(**{where: [macros]})


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (image(), EVEN),
        (image(400 - STEPS, "MONOCHROME1"), EVEN),
        (image(400 - STEPS, PresentationLUTShape="INVERSE"), EVEN),
        (image(400 - STEPS, "MONOCHROME1", PresentationLUTShape="INVERSE"), EVEN),
        (image(RescaleSlope=3, RescaleIntercept=-600, WindowCenter=[0, 9], WindowWidth=[600, 9]),
         [0, 0, 128, 255, 255]),
        (image(RescaleSlope=None, RescaleIntercept=None), EVEN),
        (image(RescaleSlope=0.001, RescaleIntercept=0, WindowCenter=0.2, WindowWidth=0.4,
               VOILUTFunction="LINEAR_EXACT"), EVEN),
        (image(WindowCenter=200, WindowWidth=400, VOILUTFunction="SIGMOID"), [30, 69, 128, 186, 225]),
        (image(VOILUTSequence=table(np.sqrt(np.arange(201) / 200) * 4095, 100, 12)), [0, 0, 180, 255, 255]),
        (image(VOILUTSequence=table(np.arange(401) * 255 / 400, 0, 8)), EVEN),
        (image(ModalityLUTSequence=table(np.arange(401)[::-1], 0, 16)), EVEN[::-1]),
        (enhanced("SharedFunctionalGroupsSequence"), [0, 0, 128, 255, 255]),
        (enhanced("PerFrameFunctionalGroupsSequence"), [0, 0, 128, 255, 255]),
        (padded(image(), PixelPaddingValue=400), [0, 85, 170, 255, 0]),
        (padded(image(kind="MONOCHROME1"), PixelPaddingValue=0, PixelPaddingRangeLimit=150), [0, 0, 255, 128, 0]),
    ],
    ids=lambda _: "",
)  # fmt: skip
def test_the_pixel_pipeline(dataset, expected, tmp_path):
    np.testing.assert_allclose(examine(saved(tmp_path / "IM0001", dataset), (1, 1, 5)).pixels.ravel(), expected, atol=1)


def test_the_sites_window_is_in_rescaled_units(tmp_path):
    path = saved(tmp_path / "x.dcm", enhanced("SharedFunctionalGroupsSequence"))
    assert examine(path, (1, 1, 5), (0, 400)).pixels.ravel().tolist() == [0, 0, 0, 128, 255]


@pytest.mark.parametrize("name", ["old.dcm", "IM0001"])
def test_a_file_with_no_preamble(name, tmp_path):
    dataset = image()
    del dataset.file_meta
    dataset.save_as(tmp_path / name, implicit_vr=True, little_endian=True)
    assert examine(tmp_path / name, (1, 1, 5)).pixels.ravel().tolist() == EVEN


def test_lossless_jpeg(tmp_path):
    """A 1×8 frame of 12 bits whose every difference is 0, so that each pixel is the first prediction, 2048."""
    frame, huffman, scan = "ffc3000b0c0001000801011100", "ffc400140001" + "00" * 16, "ffda0008010100010000"
    dataset = image(np.zeros((1, 8)), WindowCenter=2048, WindowWidth=4096)
    dataset.PixelData = encapsulate([bytes.fromhex(f"ffd8{frame}{huffman}{scan}00ffd9")])
    dataset["PixelData"].VR, dataset.file_meta.TransferSyntaxUID = "OB", pydicom.uid.JPEGLosslessSV1
    assert examine(saved(tmp_path / "x.dcm", dataset), (1, 1, 8)).pixels.ravel().tolist() == [128] * 8


@pytest.mark.parametrize(("stem", "shape"), [("MR_small", (1, 64, 64)), ("SC_rgb_rle", (3, 100, 100))])
def test_pydicoms_copies_of_one_image_agree(stem, shape):
    files = sorted(Path(pydicom.__file__).parent.glob(f"data/test_files/{stem}*.dcm"))
    with warnings.catch_warnings(action="ignore"):
        first, *others = (examine(file, shape).pixels for file in files if "frame" not in file.name)
    assert len(others) >= 2 and np.ptp(first) > 150 and all(np.array_equal(first, other) for other in others)


def test_an_export_has_patients_and_reports(tmp_path, monkeypatch):
    for number in range(10):
        saved(tmp_path / "a" / f"{number}.dcm", image(PatientID=f"P{number // 2}"))
    report = item(SOPClassUID=pydicom.uid.BasicTextSRStorage, SOPInstanceUID="1.2", file_meta=image().file_meta)
    saved(tmp_path / "a" / "0-report.dcm", report)
    task = Classification(classes=("a", "b"), image=(1, 1, 5))
    with collected_warnings() as found:
        assert read_labelled(tmp_path, task, Site(), cache_dir()).patients.tolist() == [f"p{n // 2}" for n in range(10)]
    assert "0-report.dcm is a DICOM file that holds no image" in found[0]
    (tmp_path / "a" / "9.dcm").write_text("not what it says")
    with pytest.raises(DataError, match=r"9\.dcm: it is not DICOM"):
        read_labelled(tmp_path, task, Site(), cache_dir())
    monkeypatch.setitem(sys.modules, "highdicom", None)
    with pytest.raises(DataError, match=r"fedekd\[dicom\]"):
        examine(tmp_path / "a" / "0.dcm", (1, 4, 4))
