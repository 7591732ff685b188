import gzip
import io

import numpy as np
import pytest
from PIL import Image

from flwr_faaa.data import (
    DataOptions,
    EncodingOptions,
    as_samples,
    fit_encoder,
    limits,
    load_federation,
    read_inputs,
    read_samples,
    summarise,
)
from flwr_faaa.data.options import ReadOptions
from flwr_faaa.errors import InputError

IMAGES = np.random.default_rng(0).integers(256, size=(30, 28, 28), dtype=np.uint8)
LABELS = np.arange(30) // 10


def encode_image(image, file_format="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, file_format, **options)
    return stream.getvalue()


def fit_image_encoder(samples, private=False, **settings):
    options = EncodingOptions(**settings)
    return fit_encoder([summarise(samples, options, private=private)], options)


@pytest.fixture
def image_directory(write_file, tmp_path):
    for index, (pixels, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        write_file(encode_image(Image.fromarray(pixels)), f"set/{label}/{index:02}.png")
    write_file(b"\0", "set/0/Thumbs.db")
    return tmp_path / "set"


@pytest.mark.parametrize("size", [None, 5, 40])
def test_resizing_matches_pillow(size):
    shape = (size or 16,) * 2
    expected = [Image.fromarray(x).convert("F").resize(shape, Image.BILINEAR) for x in IMAGES]
    np.testing.assert_allclose(as_samples(IMAGES, image_size=size).values, expected, atol=1e-3)


def test_all_image_sources_give_same_samples(image_directory, write_file, encode_idx, tmp_path):
    expected = as_samples(IMAGES, LABELS).fingerprint()
    np.savez(tmp_path / "a.npz", X=IMAGES[:, None], y=LABELS)
    write_file(encode_idx(LABELS), "train-labels-idx1-ubyte")
    idx_path = write_file(gzip.compress(encode_idx(IMAGES)), "train-images-idx3-ubyte.gz")
    for path in (image_directory, tmp_path / "a.npz", idx_path):
        assert read_samples(path).fingerprint() == expected


def test_color_depth_transparency_and_orientation_are_normalized(write_file):
    pixels = IMAGES[0]
    gray, exif = Image.fromarray(pixels), Image.Exif()
    exif[0x0112] = 3  # rotated by 180 degrees
    ink = Image.new("RGBA", gray.size, "black")
    ink.putalpha(Image.fromarray(255 - pixels))
    contents = [encode_image(image) for image in (gray.convert("RGB"), gray.convert("P"), ink)]
    contents.append(encode_image(Image.fromarray(pixels.astype(np.uint16) * 257)))
    contents.append(encode_image(gray.rotate(180), "JPEG", quality=100, exif=exif))
    encoder = fit_image_encoder(as_samples(IMAGES))
    for content in contents:
        samples = read_inputs(write_file(content, "a.png"), encoder, ReadOptions())
        np.testing.assert_allclose(
            encoder.encode(samples), encoder.encode(as_samples([pixels])), atol=0.01
        )


@pytest.mark.parametrize(
    "corrupt", [lambda b: b[:200], lambda b: b[:90] + b"\0\0" + b[92:], lambda b: b"text"]
)
def test_damaged_image_is_rejected_by_name(image_directory, corrupt):
    path = image_directory / "1" / "12.png"
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=r"12\.png: the image is damaged"):
        read_samples(image_directory)
    assert len(read_samples(image_directory, DataOptions(skip_bad_rows=True))) == 29


def test_oversized_image_is_rejected_by_name(image_directory, write_file):
    write_file(encode_image(Image.new("1", (8001, 8000))), "set/1/huge.png")
    with pytest.raises(InputError, match=rf"huge\.png: .* {limits.MAX_IMAGE_PIXELS:,} pixels"):
        read_samples(image_directory)


def test_truncated_idx_file_is_rejected(write_file, encode_idx):
    write_file(encode_idx(LABELS), "train-labels-idx1-ubyte")
    with pytest.raises(InputError, match="train-images-idx3-ubyte: it is damaged"):
        read_samples(write_file(encode_idx(IMAGES)[:-1], "train-images-idx3-ubyte"))


@pytest.mark.parametrize(("size", "qubits"), [(None, 6), (16, 8), (5, 5)])
def test_digits_use_log2_pixels_qubits(size, qubits):
    test = load_federation(DataOptions(data="digits", image_size=size)).test
    encoder = fit_image_encoder(test)
    assert (encoder.modality, encoder.num_qubits, encoder.amplitude) == ("image", qubits, True)
    np.testing.assert_allclose(np.linalg.norm(encoder.encode(test), axis=1), 1)


def test_raw_encoding_is_normalized_pixels_and_blank_image_is_uniform():
    samples = as_samples(IMAGES[:, :8, :8])
    pixels = samples.values.reshape(30, -1).astype(float)
    expected = pixels / np.linalg.norm(pixels, axis=1, keepdims=True)
    np.testing.assert_allclose(fit_image_encoder(samples, encoding="raw").encode(samples), expected)
    blank = as_samples(np.full((1, 28, 28), 0.3))
    np.testing.assert_allclose(fit_image_encoder(samples).encode(blank), 1 / 8)


@pytest.mark.parametrize("encoding", ["zz", "angle"])
@pytest.mark.parametrize("private", [False, True])
def test_angles_of_images_vary_with_or_without_moments(encoding, private):
    test = load_federation(DataOptions(data="digits")).test
    angles = fit_image_encoder(test, private, encoding=encoding).encode(test)
    assert np.median(angles.std(axis=0)) > 0.03


def get_client_classes(**settings):
    federation = load_federation(DataOptions(data="digits", **settings))
    trained_count = sum(len(shard.train) for shard in federation.shards)
    assert trained_count == pytest.approx(4 * len(federation.test), rel=0.03)
    assert all(
        s.held_out.class_counts.keys() == s.train.class_counts.keys() for s in federation.shards
    )
    return ["".join(shard.train.class_counts) for shard in federation.shards]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"partition": "star"}, [f"0{index}" for index in range(1, 10)]),
        ({"partition": "star", "classes": "7,1,3"}, ["17", "37"]),
        ({"partition": "star", "classes": "0,1,2", "num_clients": 3}, ["01", "02", "01"]),
        ({"partition": "star", "classes": "0,1,2,3", "num_clients": 2}, ["013", "02"]),
        ({"partition": "cycle"}, ["01", "23", "45", "67", "89"]),
        (
            {"partition": "cycle", "classes": range(4), "num_clients": 4, "classes_per_client": 3},
            ["012", "123", "023", "013"],
        ),
    ],
)
def test_star_and_cycle_assign_expected_classes(settings, expected):
    assert get_client_classes(**settings) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classes": "0,1,x"}, "no row has 'x'"),
        ({"classes": "x,y"}, "no row has any"),
        ({"partition": "cycle", "num_clients": 3}, "classes-per-client = 2.*from 4 to 10"),
        ({"partition": "star", "num_clients": 500}, "Lower num-clients"),
    ],
)
def test_impossible_selection_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        get_client_classes(**settings)
