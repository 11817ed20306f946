import numpy as np
import pytest
from PIL import Image

from qpnet.data.loading import load
from qpnet.data.settings import DataSettings


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("QPNET_CACHE", str(folder))
    return folder


@pytest.fixture
def put(tmp_path):
    """Writes a different noise image under each name, and returns the folder."""
    rng = np.random.default_rng(0)

    def write(*names, shape=(12, 16)):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, shape, np.uint8)).save(tmp_path / name, "PNG")
        return tmp_path

    return write


@pytest.fixture
def two_classes(put):
    return put(*(f"{label}/{number}.png" for label in "ab" for number in range(10)))


@pytest.fixture
def read():
    def run(spec, *, seed=0, validation=True, size=8, **options):
        return load(str(spec), DataSettings(**options), size=size, seed=seed, validation=validation)

    return run


@pytest.fixture
def save_dicom():
    from pydicom import Dataset, uid

    def save(path, values, photometric="MONOCHROME2", bits=None, **elements):
        header = Dataset()
        header.SOPClassUID, header.Modality = uid.SecondaryCaptureImageStorage, "DX"
        header.set_pixel_data(values, photometric, bits or 8 * values.itemsize)
        header.update(elements)
        path.parent.mkdir(parents=True, exist_ok=True)
        header.save_as(path, enforce_file_format=True)

    return save
