from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qpnet.data.images import decode
from qpnet.data.record import record, restore
from qpnet.data.settings import DataSettings
from qpnet.errors import UserError

tfds = pytest.importorskip("tensorflow_datasets")


@pytest.fixture(autouse=True)
def local_tfds(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))


def rewrite_as_tfrecord(folder):
    """TFDS needs TensorFlow to write its default format; TensorBoard's logs have the same framing."""
    from array_record.python.array_record_module import ArrayRecordReader
    from tensorboardX.record_writer import RecordWriter

    for shard in list(folder.glob("*.array_record*")):
        writer = RecordWriter(str(folder / shard.name.replace("array_record", "tfrecord")))
        for example in ArrayRecordReader(str(shard)).read_all():
            writer.write(example)
        writer.close()
        shard.unlink()
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_a_prepared_builder_keeps_its_classes_splits_and_deep_pixels(tmp_path, read, file_format):
    pictures = np.random.default_rng(0).integers(0, 256, (24, 12, 12), np.uint16)
    for number, picture in enumerate(pictures):
        Image.fromarray(picture * 256).save(tmp_path / f"{number}.png")

    with tfds.core.registered.skip_registration():

        class Slices(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                image = tfds.features.Image(shape=(None, None, 1), dtype=np.uint16)
                features = {"scan": image, "finding": tfds.features.ClassLabel(names=["well", "ill"])}
                return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

            def _split_generators(self, manager):
                return {"train": self._generate_examples(range(18)), "test": self._generate_examples(range(18, 24))}

            def _generate_examples(self, numbers):
                return ((n, {"scan": str(tmp_path / f"{n}.png"), "finding": n % 2}) for n in numbers)

    builder = Slices(data_dir=tmp_path / "tfds", file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    if file_format == "tfrecord":
        rewrite_as_tfrecord(Path(builder.data_dir))

    dataset = read("tfds:slices")
    assert dataset.classes == ("well", "ill")
    found = {(decode(dataset.refs[row], None).tobytes(), dataset.labels[row]) for row in dataset.rows("test")}
    assert found == {(pictures[n].astype(np.uint8).tobytes(), n % 2) for n in range(18, 24)}
    assert restore(record(dataset), DataSettings(), size=8).key == dataset.key


def test_an_unknown_name_is_refused(read):
    with pytest.raises(UserError, match="tfds:no_such_slices is not in"):
        read("tfds:no_such_slices")
