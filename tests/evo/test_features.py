import hashlib
from itertools import product

import numpy as np
import pytest

from qpnet.errors import UserError
from qpnet.evo import descriptor
from qpnet.evo.features import describe, informative

# What Xirong Li's library gives for the image in the test below.
LIBRARY = """
0.144985987 0 0 0.207122838 0.082849135 0 0 0 0 0.217478980 0.245588508 0 0 0 0.149128443 0 0 0 0 0.209711873 0 0 0 0
0.217774870 0.269682389 0.252689862 0.253150135 0 0.165698270 0 0.203670791 0.041424568 0
0.265357375 0.267814646 0.151890081 0.289971973 0.286240030 0.218024040 0.240581142 0 0 0
0.051197177 0.211307218 0.396933421 0.049339130 0.085680399 0.071146807 0.125442606
0.204035083 0.614402814 0.300357255 0.237987558 0.309506477 0.216377711 0.236667504
0.392290835 0.446807723 0.645356883 0.182031903 0.302534843 0.324533987
"""


def plain_descriptor(image):
    rgb = np.broadcast_to(image, (*image.shape[:2], 3)).astype(int)

    def ring(plane):
        height, width = plane.shape
        return [plane[y : height - 2 + y, x : width - 2 + x] for y, x in product(range(3), repeat=2)]

    bins = ring(descriptor.bin_table()[(rgb // 16) @ [256, 16, 1]])
    alike = sum(each == bins[4] for each in bins) - 1
    clumping = [alike[bins[4] == bin].mean() if bin in bins[4] else 0 for bin in range(44)]
    w = 2**0.5
    masks = [
        [-1, 1, -1, 1, 0, 1, -1, 1, -1],
        [-1, 0, 1, -w, 0, w, -1, 0, 1],
        [-1, -w, -1, 0, 0, 0, 1, w, 1],
        [0, -w, 0, w, 0, w, 0, -w, 0],
        [w, 0, -w, 0, 0, 0, -w, 0, w],
        [1, 0, -1, -w, 0, w, 1, 0, -1],
        [-1, w, -1, 0, 0, 0, 1, -w, 1],
    ]
    sizes = np.abs(np.tensordot(masks, ring(rgb.mean(2)), 1))
    blocks = clumping, [*sizes.mean((1, 2)), *sizes.std((1, 2))], [*rgb.mean((0, 1)), *rgb.std((0, 1))]
    return np.concatenate([np.divide(block, max(np.linalg.norm(block), 1e-4)) for block in blocks])


def test_the_colour_bins_are_the_librarys():
    digest = hashlib.sha256(descriptor.bin_table().astype(np.uint8).tobytes()).hexdigest()
    assert digest == "0ede3529da2ff2dd603b8cc66f5b3bf9a909c1b71728276294effcbf0add8090"


def test_the_descriptor_is_the_librarys():
    y, x = np.indices((24, 32))
    image = np.dstack([4 * x + 2 * y, x * y // 4 + 5 * y, 255 - 7 * x + y * y // 8]).astype(np.uint8)
    np.testing.assert_allclose(describe([image], np.asarray).iloc[0], np.array(LIBRARY.split(), float), atol=1e-6)


def test_images_of_any_size_share_two_compiled_kernels_and_match_the_plain_formulas():
    random = np.random.default_rng(0)
    shapes = [(3, 3), (3, 2000), (1500, 3), (32, 32), (400, 401), *random.integers(3, 60, (70, 2))]
    images = [random.integers(0, 256, (*shape, random.choice([1, 3])), np.uint8) for shape in shapes]
    ramp = np.add.outer(np.arange(100), np.arange(150))[..., None].astype(np.uint8)
    images += [ramp, ramp[::-1, ::2], np.full((300, 300, 3), 255, np.uint8), np.zeros((9, 9, 1), np.uint8)]
    np.testing.assert_allclose(describe(images, np.asarray), [plain_descriptor(image) for image in images], atol=1e-6)
    assert descriptor._pixel_sums._cache_size() == 2
    assert descriptor._window_sums._cache_size() == 1


def test_gray_images_come_down_to_the_papers_29_variables():
    table = informative(describe([np.arange(255, dtype=np.uint8).reshape(15, 17, 1)], np.asarray))
    assert table.shape == (1, 29)
    assert table.columns[4] == "clumping of gray levels 128–143"


def test_a_region_is_named_for_where_it_lies():
    image = np.zeros((30, 60, 3), np.uint8)
    image[:10, 40:] = 90
    image[20:, :20:2] = 200
    row = describe([image], np.asarray, "regions").iloc[0]
    assert row[row > 0].to_dict() == pytest.approx(
        {
            "brightness of upper right": 90,
            "brightness of lower left": 100,
            "contrast of lower left": 100,
            "texture of lower left": 200 * 190 / 370,
        }
    )


def test_an_image_without_an_interior_is_refused_by_name():
    with pytest.raises(UserError, match=r"thin\.png has 9×2 pixels"):
        describe(["thin.png"], lambda _: np.zeros((2, 9, 1), np.uint8))
