"""`tfds:NAME`, through tensorflow-datasets but without TensorFlow."""

import json
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from qpnet.data import cache
from qpnet.data.dataset import Listing, blanks, texts
from qpnet.data.decoded import stamp
from qpnet.data.images import ImageRef
from qpnet.data.settings import DataSettings
from qpnet.data.words import listed, split_named
from qpnet.errors import UserError, require
from qpnet.progress import progress

try:
    import tensorflow_datasets as tfds
except ImportError as missing:
    raise UserError("tfds:NAME needs tensorflow-datasets. Run `pip install 'qpnet[tfds]'`.") from missing


def read_tfds(origin: str, settings: DataSettings) -> Listing:
    builder = _prepared(origin)
    image = _feature(origin, builder, tfds.features.Image, None, "image")
    label = _feature(origin, builder, tfds.features.ClassLabel, settings.label, "label")
    splits = [name for name in builder.info.splits if split_named(name)] or list(builder.info.splits)
    identity = " ".join([image, label, *(stamp(str(file)) for file in sorted(Path(builder.data_dir).iterdir()))])

    def unpack(place: Path) -> None:
        items, total = [], sum(builder.info.splits[split].num_examples for split in splits)
        with open(place / "files", "wb") as files, progress("Unpacking", total) as advance:
            for split in splits:
                for number, example in enumerate(_examples(builder, split, image)):
                    items.append((split, number, int(example[label]), files.tell(), files.write(example[image])))
                    advance(1)
        (place / "items.json").write_text(json.dumps(items))

    with cache.entry("archive", identity, int(builder.info.dataset_size), unpack, settings) as place:
        items = json.loads((place / "items.json").read_text())
        files = np.asarray(np.memmap(place / "files", np.uint8, "r"))
    classes, others = builder.info.features[label].names, set(builder.info.splits) - set(splits)
    return Listing(
        refs=[ImageRef(f"{origin}:{split}[{n}]", content=files[at : at + size]) for split, n, _, at, size in items],
        labels=texts([classes[item[2]] if item[2] >= 0 else "" for item in items]),  # A withheld label is -1.
        splits=texts([split_named(item[0]) for item in items]),
        patients=blanks(len(items)),
        classes=tuple(classes),
        identity=identity,
        notes=(f"Left out the splits {listed(sorted(others))}.",) if others else (),
    )


def _prepared(origin: str) -> Any:
    name = origin.removeprefix("tfds:")
    try:
        with redirect_stdout(sys.stderr):
            builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR"))  # TFDS reads it only on import.
            if not builder.is_prepared():
                builder.download_and_prepare(file_format="array_record")
    except tfds.core.registered.DatasetNotFoundError as error:
        raise UserError(f"{origin} is not in the TFDS catalogue, nor prepared under $TFDS_DATA_DIR.") from error
    except Exception as error:  # Each data set's own code downloads and converts it, and may raise anything.
        raise UserError(f"{origin} could not be prepared: {str(error).strip()}\nTry `tfds build {name}`.") from error
    return builder


def _feature(origin: str, builder: Any, kind: type, chosen: str | None, usual: str) -> str:
    names = [name for name, feature in builder.info.features.items() if isinstance(feature, kind)]
    require(names, f"{origin} has no {usual} for each item. It has {listed(builder.info.features.keys())}.")
    require(chosen is None or chosen in names, f"--label {chosen}: the labels of {origin} are {listed(names)}.")
    return chosen or next(name for name in (*(builder.info.supervised_keys or ()), usual, *names) if name in names)


def _examples(builder: Any, split: str, image: str) -> Iterator[dict[str, Any]]:
    # TFDS's own decoding would wrap 16-bit pixels modulo 256.
    decoders = {image: tfds.decode.SkipDecoding()}
    if builder.info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        yield from builder.as_data_source(split, decoders=decoders)
        return
    # TFDS reads its default format only through TensorFlow. A record is a length, a checksum, data and a checksum.
    for path in builder.info.splits[split].filepaths:
        with open(path, "rb") as file:
            while head := file.read(12):
                record = file.read(struct.unpack("<QI", head)[0] + 4)[:-4]
                yield builder.info.features.deserialize_example_np(record, decoders=decoders)
