import io
import struct
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, features

from difflab.vision import load_photo

pytestmark = pytest.mark.filterwarnings("error:The photo")

RAMP = np.arange(256).reshape(16, 16)
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
HEIC = (Path(__file__).parents[1] / "data" / "cat.heic").read_bytes()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """From a file's bytes to its (rows, columns, 3) levels in 0..255."""
    path = tmp_path_factory.mktemp("photos") / "photo"

    def read(content):
        path.write_bytes(content)
        return (255 * load_photo(path)).round().int().permute(1, 2, 0).numpy()

    return read


def saved(picture, kind, **options):
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(
        file := io.BytesIO(), kind, **options
    )
    return file.getvalue()


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png(rows, *chunks, columns=1, depth=8, colour_type=2):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", columns, len(rows), depth, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + bytes(row) for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + pixels + chunk(b"IEND", b"")


def tiff(values, photometric=1, bits=None, data=None):
    data, (rows, columns) = data or values.tobytes(), values.shape
    tags = {256: columns, 257: rows, 258: bits or 8 * values.itemsize, 259: 1, 262: photometric, 273: 8, 278: rows}
    tags |= {279: len(data), 339: " uif".index(values.dtype.kind)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def gamma(value):
    return chunk(b"gAMA", struct.pack(">I", round(1e5 * value)))


def cicp(*codes):
    return chunk(b"cICP", bytes(codes))


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("u4", 2**32 - 1), ("u2", 65535)])
def test_a_type_of_grey_has_its_white(read, dtype, white):
    assert np.array_equal(read(tiff((RAMP[:10] / 255 * white).astype(dtype)))[..., 0], RAMP[:10])


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("f4", -1, 1), ("f4", 0, 4), ("f4", 0, 255), ("f4", 280, 300), ("f4", -3e38, 3e38), ("f4", -9, -2)]
    + [("i1", -128, 127), ("i2", -32768, 32767), ("i4", 0, 4080)],
)
def test_greys_with_no_known_white_are_refused(read, dtype, low, high):
    with pytest.raises(ValueError, match="black is 0 and white is 1" if dtype == "f4" else "signed integers"):
        read(tiff((low + RAMP * (high - low) / 255).astype(dtype)))


def test_stray_values_leave_the_range_alone(read):
    values, expected = (RAMP / 255).astype("f4"), RAMP.copy()
    values[1, :5], expected[1, :5] = [np.nan, np.inf, -np.inf, 1e9, -0.01], [255, 255, 0, 255, 0]
    with pytest.warns(UserWarning, match="1 of its pixels are NaN"):
        assert np.array_equal(read(tiff(values))[..., 0], expected)


@pytest.mark.parametrize(("value", "level"), [(0, 0), (0.2, 51), (1, 255)])
def test_a_plain_float_picture(read, value, level):
    assert (read(tiff(np.full((2, 2), value, "f4"))) == level).all()


def test_a_stated_range_is_kept(read):
    assert read(tiff(np.zeros((1, 2), "u2"), bits=12, data=b"\xff\xf3\x33\0"))[0, :, 0].tolist() == [255, 51]
    assert read(tiff(np.array([[0, 13107]], "u2"), photometric=0))[0, :, 0].tolist() == [255, 204]
    assert read(b"P5 2 1 1000 " + struct.pack(">2H", 0, 100))[0, :, 0].tolist() == pytest.approx([0, 25.5], abs=0.5)
    with pytest.warns(UserWarning, match="almost black.*end at 255"):
        assert read(tiff(RAMP.astype("u2"))).max() == 1


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_every_orientation(read, kind, orientation, mode):
    (exif := Image.Exif())[0x112] = orientation
    picture = Image.fromarray(PIXELS).convert(mode)
    stored = read(saved(picture, kind))
    across = stored.swapaxes(0, 1)
    expected = {2: stored[:, ::-1], 3: stored[::-1, ::-1], 4: stored[::-1], 5: across, 6: across[:, ::-1]}
    expected |= {7: across[::-1, ::-1], 8: across[::-1]}
    assert np.array_equal(read(saved(picture, kind, exif=exif)), expected.get(orientation, stored))


def test_a_mistyped_tag_does_not_cost_the_orientation(read):
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x112, 3, 1, 6, 0x11A, 2, 3, b"72\0\0", 0)
    assert read(saved(PIXELS, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)).shape == (6, 4, 3)


@pytest.mark.parametrize(
    ("kind", "metadata", "cause"),
    [
        ("JPEG", {"icc_profile": b"junk" * 40}, "profile is damaged"),
        ("PNG", {"icc_profile": SRGB[:200]}, "profile is damaged"),
        ("TIFF", {"icc_profile": SRGB.replace(b"rXYZ", b"none")}, "profile is damaged"),
        ("PNG", {"icc_profile": SRGB.replace(b"RGB ", b"GRAY", 1)}, "for GRAY and its pixels are RGB"),
        ("JPEG", {"icc_profile": SRGB.replace(b"RGB ", b"CMYK", 1)}, "for CMYK and its pixels are RGB"),
        ("PNG", {"exif": b"Exif\0\0junkjunkjunk"}, "EXIF"),
        ("WEBP", {"exif": b"Exif\0\0II*\0"}, "EXIF"),
    ],
)
def test_damaged_metadata_is_named_and_left_out(read, kind, metadata, cause):
    with pytest.warns(UserWarning, match=cause):
        assert np.array_equal(read(saved(PIXELS, kind, **metadata)), read(saved(PIXELS, kind)))


@pytest.mark.parametrize(
    ("number", "data"), [(0, b"JFIF"), (2, b"ICC_PROFILE\0"), (13, b"Photoshop 3.0\08BIM\4\4"), (14, b"Adobe")]
)
def test_a_jpegs_cut_segment_costs_nothing_else(read, number, data):
    (exif := Image.Exif())[0x112] = 6
    whole = saved(PIXELS, "JPEG", exif=exif)
    with warnings.catch_warnings(record=True, action="always") as caught:
        shown = read(whole[:2] + struct.pack(">BBH", 255, 0xE0 + number, len(data) + 2) + data + whole[2:])
    assert np.array_equal(shown, read(whole))
    assert all(f"APP{number} segment" in str(warning.message) for warning in caught)


def test_a_damaged_header_is_named(read):
    with pytest.raises(ValueError, match=r"PNG header.*checksum in b'IHDR'"):
        read(png([[1, 2, 3]]).replace(b"IHDR\0", b"IHDR\1"))


def test_cmyk_with_a_profile_for_rgb(read):
    with pytest.warns(UserWarning, match="for RGB and its pixels are CMYK"):
        assert np.array_equal(read(saved(Image.fromarray(PIXELS).convert("CMYK"), "TIFF", icc_profile=SRGB)), PIXELS)


def test_lab_gives_its_colours(read):
    lab = Image.new("RGB", (2, 2), (200, 60, 40)).convert("LAB")
    assert read(saved(lab, "TIFF"))[0, 0].tolist() == pytest.approx([200, 60, 40], abs=3)


@pytest.mark.parametrize(
    "damaged",
    [
        gamma(1)[:-1] + b"?",
        gamma(0),
        chunk(b"gAMA", b"\1"),
        chunk(b"cHRM", bytes(32)),
        chunk(b"tRNS", b"\1"),
        chunk(b"iCCP", b"name\0\7junk"),
        cicp(1, 99, 0, 1),
        cicp(1),
    ],
    ids=lambda damaged: damaged[4:8].decode(),
)
def test_a_damaged_chunk_is_named_and_left_out(read, damaged):
    with pytest.warns(UserWarning, match=f"its {damaged[4:8].decode()} chunk"):
        assert read(png([[200, 60, 40]], damaged)).tolist() == [[[200, 60, 40]]]


@pytest.mark.parametrize("comes_last", [False, True])
def test_a_chunk_that_stops_pillow_costs_nothing_else(read, comes_last):
    (exif := Image.Exif())[0x112] = 6
    whole = saved(PIXELS, "PNG", exif=exif)
    large, at = chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2**21))), len(whole) - 12 if comes_last else 33
    with pytest.warns(UserWarning, match="its zTXt chunk"):
        assert np.array_equal(read(whole[:at] + large + whole[at:] + b"trailer"), np.rot90(PIXELS, -1))


def test_texts_with_the_names_of_chunks_mean_nothing(read):
    namesakes = (chunk(b"tEXt", name + b"\0high") for name in (b"gamma", b"transparency", b"chromaticity"))
    assert read(png([[200, 60, 40]], *namesakes)).tolist() == [[[200, 60, 40]]]


def test_primaries_that_pillow_cannot_apply_are_named(read):
    p3 = chunk(b"cHRM", struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000))
    with pytest.warns(UserWarning, match="cHRM chunk states other primaries"):
        assert read(png([[215, 69, 50]], p3)).tolist() == [[[215, 69, 50]]]


@pytest.mark.parametrize(
    ("chunks", "stored", "shown"),
    [
        ([gamma(1)], [0, 55, 128], [0, 128, 188]),
        ([gamma(0.45455)], [3, 55, 128], [3, 55, 128]),
        ([gamma(1), chunk(b"sRGB", b"\0")], [3, 55, 128], [3, 55, 128]),
        ([gamma(1), chunk(b"iCCP", b"a\0\0" + zlib.compress(SRGB))], [3, 55, 128], [3, 55, 128]),
        ([cicp(1, 8, 0, 1), chunk(b"iCCP", b"a\0\0" + zlib.compress(SRGB))], [0, 55, 128], [0, 128, 188]),
        ([cicp(1, 13, 0, 0)], [16, 235, 89], [0, 255, 85]),
        ([cicp(12, 13, 0, 1)], [215, 69, 50], [233, 52, 36]),
        (
            [cicp(9, 8, 0, 1)],
            [147, 62, 54],
            [231, 124, 124],
        ),  # 0.2 + 0.6 red, which is (0.627, 0.069, 0.016) in BT.2020
    ],
)
def test_a_pngs_colour_space_is_applied(read, chunks, stored, shown):
    assert read(png([stored], *chunks))[0, 0].tolist() == pytest.approx(shown, abs=0 if stored == shown else 2)


@pytest.mark.parametrize(("curve", "white", "level"), [(16, 0.5807, 100), (18, 0.75, 118)])
def test_hdr_has_its_reference_levels(read, curve, white, level):
    """BT.2408 gives these signals for an 18% grey card and for white. Under PQ the card is 26 of 203 cd/m²."""
    rows = [struct.pack(">H", round(65535 * value)) for value in (0.38, white)]
    with pytest.warns(UserWarning, match="HDR"):
        shown = read(png(rows, cicp(9, curve, 0, 1), depth=16, colour_type=0))
    assert shown[:, 0, 0].tolist() == pytest.approx([level, 255], abs=1)


@pytest.mark.parametrize("codes", [(1, 8), (12, 13), (9, 1)])
@pytest.mark.parametrize("kind", ["HEIC", *["AVIF"] * ("avif" in features.get_supported_modules())])
def test_nclx_means_what_cicp_does(read, codes, kind):
    content = HEIC if kind == "HEIC" else saved(read(HEIC).astype(np.uint8), kind)
    plain = read(content).astype(np.uint8)
    shown = read(content.replace(b"nclx\0\1\0\x0d", b"nclx" + struct.pack(">2H", *codes)))
    assert np.array_equal(shown, read(png(plain.reshape(40, -1), cicp(*codes, 0, 1), columns=60)))
    assert np.abs(shown - plain).max() > 5


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key", "other"),
    [
        (1, 0, b"\x40", [0], 255),
        (1, 0, b"\x80", [1], 0),
        (2, 0, b"\x60", [1], 170),
        (4, 0, b"\x31", [3], 17),
        (8, 0, b"\7\x08", [7], 8),
        (16, 0, b"\x20\1\x20\2", [0x2001], 32),
        (8, 2, b"\1\2\3\1\2\4", [1, 2, 3], 1),
        (16, 2, b"\x20\1" * 3 + b"\1\1" * 3, [0x2001] * 3, 1),
    ],
)
def test_a_transparent_colour_at_every_depth(read, depth, colour_type, row, key, other):
    transparent = chunk(b"tRNS", struct.pack(f">{len(key)}H", *key))
    assert read(png([row], transparent, columns=2, depth=depth, colour_type=colour_type))[0, :, 0].tolist() == [
        255,
        other,
    ]


def test_a_palette_has_its_opacities_and_its_gamma(read):
    chunks = gamma(1), chunk(b"PLTE", bytes([0] * 3 + [55] * 3)), chunk(b"tRNS", b"\x33")
    assert read(png([[0, 1]], *chunks, columns=2, colour_type=3))[0, :, 0].tolist() == [204, 128]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP", "GIF", "BMP", "HEIF"])
@settings(max_examples=60)
@given(place=st.floats(0, 1), damage=st.none() | st.binary(min_size=1, max_size=2))
def test_any_damage_gives_a_photo_or_a_clear_error(read, kind, place, damage):
    (exif := Image.Exif()).update({0x112: 6, 0x11A: 72.0, 0x128: 2})
    whole = HEIC if kind == "HEIF" else saved(PIXELS, kind, exif=exif, icc_profile=SRGB)
    at = round(place * len(whole))
    with warnings.catch_warnings(action="ignore"):
        try:
            outcome = read(whole[:at] + (damage + whole[at + len(damage) :] if damage else b"")).shape[2]
        except ValueError as error:
            outcome = str(error)[:9]
    assert outcome in (3, "Cannot re", "The photo")
