"""Images that are near copies of one another, in a set that names no patients."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.sparse.csgraph import connected_components

from fedekd_app.data.pool import in_chunks

_SIDE = 32


def near_copies(images: np.ndarray, correlation: float) -> np.ndarray:
    """A group's number for each image. Only the middle's fine detail counts, since frames and shading are common."""

    def detail(image: np.ndarray) -> np.ndarray:
        height, width = (side // 5 for side in image.shape[:2])
        middle = image[height : -height or None, width : -width or None].mean(2, np.float32)
        small = np.asarray(Image.fromarray(middle).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))
        fine = (small - gaussian_filter(small, 2)).ravel()
        return np.asarray(fine / (np.linalg.norm(fine) + 1e-6))

    details = np.array([detail(image) for chunk in in_chunks(images, np.arange(len(images))) for image in chunk])
    return np.asarray(connected_components(details @ details.T > correlation, directed=False)[1])
