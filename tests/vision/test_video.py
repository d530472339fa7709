import subprocess

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from difflab.drawing import panels
from difflab.vision.video import load_video

STEP = 4  # grey levels from one frame to the next, so a frame tells its own number


def ffmpeg(*words):
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-y", "-v", "error", *map(str, words)], check=True)


def counting(path, rate, count=60, edit="null", options=()):
    source = f"color=s=16x16:r={rate},format=rgb24,geq=r={STEP}*N:g={STEP}*N:b={STEP}*N,trim=end_frame={count}"
    codec = {".mov": "png", ".avi": "png", ".mkv": "ffv1", ".gif": "gif"}.get(path.suffix)
    if path.suffix == ".gif":
        edit += ",split[a][b];[a]palettegen[p];[b][p]paletteuse"
    coding = ["-c:v", codec] if codec else ["-crf", 1, "-pix_fmt", "yuv420p"]
    ffmpeg("-f", "lavfi", "-i", source, *options, "-vf", edit, "-fps_mode", "passthrough", *coding, path)
    return path


def numbers(frames):
    return (frames.mean((1, 2, 3)) * 255 / STEP).round().int().tolist()


def greys(count, size=(8, 8)):
    return [Image.new("RGB", size, (STEP * number,) * 3) for number in range(count)]


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("a.mp4", 30),
        ("a.mp4", 30000 / 1001),
        ("a.mov", 240),
        ("a.mov", 1 / 3),
        ("a.avi", 12.5),
        ("-a: b|é.mkv", 24000 / 1001),
        ("a.webm", 30),
        ("a.ts", 25),
        ("a.gif", 30),
        ("a.gif", 24),
        ("a.gif", 100),
    ],
)
def test_an_even_clip_keeps_its_frames_and_its_rate(tmp_path, name, rate):
    frames, found = load_video(counting(tmp_path / name, rate), 8)
    assert numbers(frames) == list(range(60))
    assert found == pytest.approx(rate, rel=2e-4)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.gif"])
@pytest.mark.parametrize("dropped", [{30}, {5, 15, 25, 35}, set(range(1, 40))])
def test_a_dropped_frame_leaves_the_others_at_their_times(tmp_path, name, dropped):
    edit = "select='not({})'".format("+".join(f"eq(n,{number})" for number in dropped))
    frames, rate = load_video(counting(tmp_path / name, 30, edit=edit), 8)
    assert rate == 30
    assert numbers(frames)[:60] == [max(set(range(number + 1)) - dropped) for number in range(60)]


@settings(max_examples=15)
@given(st.lists(st.integers(2, 40), min_size=2, max_size=12))
def test_a_gifs_uneven_delays_are_kept(tmp_path_factory, hundredths):
    path, (first, *rest) = tmp_path_factory.mktemp("gif") / "a.gif", greys(len(hundredths))
    first.save(path, save_all=True, append_images=rest, duration=[10 * delay for delay in hundredths], loop=0)
    frames, rate = load_video(path, 8)
    times = np.cumsum([0, *hundredths]) / 100
    assert [numbers(frames).index(number) / rate for number in range(len(rest) + 1)] == pytest.approx(
        times[:-1], abs=0.01
    )
    assert len(frames) / rate == pytest.approx(times[-1], abs=1 / rate)


def test_a_phones_jitter_adds_no_frames(tmp_path):
    jitter, options = "settb=1/9000,setpts=N*300+20*sin(N*N)", ["-enc_time_base", "1/9000"]
    frames, rate = load_video(counting(tmp_path / "a.mp4", 30, edit=jitter, options=options), 8)
    assert numbers(frames) == list(range(60))
    assert rate == pytest.approx(30, rel=2e-3)


def test_time_starts_at_the_first_frame_not_at_the_sound(tmp_path):
    sound = ["-f", "lavfi", "-i", "anullsrc=d=4", "-c:a", "pcm_u8"]
    frames, rate = load_video(counting(tmp_path / "a.mkv", 30, edit="setpts=PTS+1/TB", options=sound), 8)
    assert (numbers(frames), rate) == (list(range(60)), 30)


@pytest.mark.parametrize(("pixel_aspect", "turns", "rows"), [(1, 0, 10), (2, 0, 5), (1, 1, 90), (2, 1, 180)])
def test_a_clip_has_the_shape_that_a_player_shows(tmp_path, pixel_aspect, turns, rows):
    source = f"color=black:s=46x16:d=0.2,format=rgb24,crop=45:15,drawbox=w=22:c=white:t=fill,setsar={pixel_aspect}"
    ffmpeg("-f", "lavfi", "-i", source, "-c:v", "png", tmp_path / "a.mov")
    ffmpeg("-display_rotation", 90 * turns, "-i", tmp_path / "a.mov", "-c", "copy", tmp_path / "b.mov")
    frames, _ = load_video(tmp_path / "b.mov", 30)
    assert frames.shape == (5, 3, rows, 30)
    stored = torch.rot90(frames, -turns, (2, 3))
    assert stored[..., :5].min() > 0.9 > 0.1 > stored[..., -5:].max()


@pytest.mark.parametrize("count", [1, 1001])
def test_too_few_or_too_many_frames_are_refused(tmp_path, count):
    with pytest.raises(ValueError, match="2 to 1,000 frames"):
        load_video(counting(tmp_path / "a.mov", 30, count), 8)


def test_the_most_frames_are_read(tmp_path):
    assert len(load_video(counting(tmp_path / "a.mkv", 30, 1000), 8)[0]) == 1000


def test_a_long_pause_counts_towards_the_limit(tmp_path):
    with pytest.raises(ValueError, match=r"lasts 102 s.*Cut it"):
        load_video(counting(tmp_path / "a.mkv", 30, edit="setpts='PTS+gt(N,9)*100/TB'"), 8)


def test_a_cut_file_gives_its_first_frames_or_the_cause(tmp_path):
    for path in (counting(tmp_path / "a.mkv", 30), counting(tmp_path / "a.mp4", 30)):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames, rate = load_video(tmp_path / "a.mkv", 8)
    assert numbers(frames) == list(range(len(frames)))
    assert rate == pytest.approx(30, rel=1e-3)
    with pytest.raises(ValueError, match="moov atom not found"):
        load_video(tmp_path / "a.mp4", 8)


@pytest.mark.parametrize(("rate", "hold"), [(30, False), (12, True), (12.4, True), (240, False)])
def test_a_written_video_keeps_its_times(tmp_path, rate, hold):
    panels.save_video(greys(20, (16, 16)), tmp_path / "a.mp4", rate, hold)
    frames, found = load_video(tmp_path / "a.mp4", 8)
    assert found == pytest.approx(rate)
    assert numbers(frames) == list(range(20)) + [19] * round(rate * hold)


@pytest.mark.parametrize(("space", "is_hdr"), [("t=smpte2084:p=bt2020", True), ("t=iec61966-2-1:p=smpte432", False)])
def test_wide_colours_and_hdr_are_read_as_srgb(tmp_path, space, is_hdr, recwarn):
    source = (
        "color=0xC03020:s=16x16:d=0.3:r=10,format=gbrp,setparams=range=pc:color_primaries=bt709:color_trc=iec61966-2-1"
    )
    conversion = f"zscale=min=gbr:{space}:m=bt2020nc:r=tv:npl=203:agamma=0,format=yuv444p10le"
    ffmpeg("-f", "lavfi", "-i", source, "-vf", conversion, "-c:v", "ffv1", tmp_path / "wide.mkv")
    colour = load_video(tmp_path / "wide.mkv")[0][0, :, 8, 8] * 255
    assert (colour - torch.tensor([192, 48, 32])).abs().max() < 4
    assert any("HDR" in str(warning.message) for warning in recwarn) == is_hdr


def test_hybrid_log_gamma_has_its_white_at_three_quarters(tmp_path):
    source = "color=0x808080:s=16x16:d=0.3:r=10,format=gbrp,setparams=color_primaries=bt2020:color_trc=arib-std-b67"
    ffmpeg("-f", "lavfi", "-i", source, "-c:v", "ffv1", tmp_path / "phone.mkv")
    with pytest.warns(UserWarning, match="HDR"):
        frames, _ = load_video(tmp_path / "phone.mkv")
    light = (128 / 255) ** 2 / 3 / 0.265  # by BT.2100, over that of 0.75
    assert (frames - (1.055 * light ** (1 / 2.4) - 0.055)).abs().max() < 2 / 255


def test_a_transparent_clip_is_on_white(tmp_path):
    first, *rest = (Image.new("RGBA", (8, 8), (0, 0, 0, opacity)) for opacity in (0, 51, 255))
    first.save(tmp_path / "clear.apng", save_all=True, append_images=rest, duration=100)
    assert (load_video(tmp_path / "clear.apng")[0][:, 0, 0, 0] * 255).round().tolist() == [255, 204, 0]
