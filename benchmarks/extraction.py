"""Print the figures of docs/reference/performance.md and docs/methods/fc2.md for this machine.

    python benchmarks/extraction.py [rate] [clip] [memory] [still] [fc2] [--video FILE]

`clip` and `still` read --video, which should last ten seconds. Without one they draw a pattern.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

from avvp_zoo import load_config
from avvp_zoo.data.datasets.llp_classes import LLP_CLASSES
from avvp_zoo.extraction.media import Media
from avvp_zoo.extraction.pipeline import Runtime, extract_features
from avvp_zoo.extraction.sampling import Picture, Sound, compute_frame_offsets
from avvp_zoo.models.building import build_model
from avvp_zoo.structures import MAX_SEGMENTS, Batch, DataSpec, InputSpec
from avvp_zoo.utils.allocator import keep_freed_memory
from avvp_zoo.utils.devices import choose_device

MEMORY_CASES = {
    "Whisper tiny and ViT-B/32": ["--audio", "hf:openai/whisper-tiny", "--visual", "clip:ViT-B-32"],
    "log-mel and raw frames": ["--audio", "log-mel", "--visual", "frames:size=224,frames=4"],
}


def write_video(path: Path, seconds: int, frame_rate: int = 4, size: tuple[int, int] = (320, 240)) -> Path:
    """A drifting pattern at `frame_rate` frames a second, with a tone."""
    pattern = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    pattern = pattern.repeat(size[1] // 6, 0).repeat(size[0] // 8, 1)
    tone = 0.2 * np.sin(2 * np.pi * 440 * np.arange(16_000, dtype=np.float32)[None] / 16_000)
    with av.open(path, "w") as file:
        video = file.add_stream("libx264", frame_rate, {"preset": "veryfast"}, width=size[0], height=size[1])
        audio = file.add_stream("pcm_s16le", 16_000, layout="mono")
        for second in range(seconds):
            for shift in range(frame_rate * second, frame_rate * (second + 1)):
                file.mux(video.encode(av.VideoFrame.from_ndarray(np.roll(pattern, shift, 1), "rgb24")))
            samples = av.AudioFrame.from_ndarray(tone, "flt", "mono")
            samples.sample_rate = 16_000
            samples.pts = 16_000 * second
            file.mux(audio.encode(samples))
        file.mux([*video.encode(), *audio.encode()])
    return path


def measure_median_seconds(action: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """Return the median seconds, and the result."""
    seconds = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        result = action()
        seconds.append(time.perf_counter() - start_time)
    return statistics.median(seconds), result


@torch.no_grad()
def time_clip(video: Path) -> None:
    import open_clip

    runtime = Runtime.from_options()
    name = "ViT-L-14-quickgelu"
    model, _, transform = open_clip.create_model_and_transforms(name, "openai", device=runtime.device)

    def run_plain_loop() -> torch.Tensor:
        frame_by_second = {}
        with av.open(video) as file:
            for frame in file.decode(video=0):
                frame_by_second[int(np.ceil((frame.time or 0) - 0.5))] = frame
        rows = []
        for second in range(10):
            image = frame_by_second[second].to_image().resize((224, 224), Image.Resampling.BICUBIC)
            rows.append(model.eval().encode_image(transform(image)[None].to(runtime.device)).cpu())
        return torch.cat(rows)

    plain_seconds, expected = measure_median_seconds(run_plain_loop, 3)
    extractor = runtime.load_extractor({"type": "OpenCLIP", "model": name})
    keep_freed_memory()

    def extract_visual(runtime: Runtime) -> torch.Tensor:
        (extracted,) = extract_features([Media.probe(video, MAX_SEGMENTS)], [extractor], runtime)
        return torch.from_numpy(extracted.features["visual"][0].read(0, 10))

    seconds, actual = measure_median_seconds(lambda: extract_visual(runtime), 3)
    one_by_one = extract_visual(Runtime.from_options(batch_size=1))
    print(
        f"ViT-L/14, ten frames with decoding, on {runtime.device}: plain fp32 loop {plain_seconds:.2f} s, "
        f"ours in {runtime.precision} {seconds:.2f} s: {plain_seconds / seconds:.1f}x. Lowest cosine: "
        f"{torch.cosine_similarity(actual, expected).min():.4f} to the loop, "
        f"{torch.cosine_similarity(actual, one_by_one).min():.4f} to a batch size of 1."
    )


def write_still_camera(source: Path, path: Path, seconds: int = 120) -> Path:
    """The source's first frame with sensor noise, and its audio in a loop. It plays for 2 s in every 30."""
    decoded = list(
        Media.probe(source, MAX_SEGMENTS).decode(
            [Picture((360, 640), compute_frame_offsets(25)), Sound(48_000)]
        )
    )
    frame_chunks, waveforms = ([chunk for reader, chunk in decoded if reader == index] for index in (0, 1))
    noise = np.random.default_rng(0).normal(0, 2, (7, 360, 640, 3))
    static_frames = (frame_chunks[0][0] + noise).clip(0, 255).astype(np.uint8)
    with av.open(path, "w") as file:
        video = file.add_stream("libx264", 25, {"preset": "veryfast"}, width=640, height=360)
        audio = file.add_stream("pcm_s16le", 48_000, layout="mono")
        for second in range(seconds):
            frames = (
                frame_chunks[second % len(frame_chunks)]
                if second % 30 in (14, 15)
                else static_frames[np.arange(25) % 7]
            )
            for pixels in frames:
                file.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            samples = av.AudioFrame.from_ndarray(waveforms[second % len(waveforms)][None], "flt", "mono")
            samples.sample_rate = 48_000
            samples.pts = 48_000 * second
            file.mux(audio.encode(samples))
        file.mux([*video.encode(), *audio.encode()])
    return path


def time_still_camera(video: Path, directory: Path) -> None:
    """The extractors of `avvp predict`, beside those that embed every second alone."""
    runtime = Runtime.from_options()
    keep_freed_memory()
    pairs = [("CLAP", "SigLIP"), ("CLAPWindows", "SigLIPChanges")]
    extractors = [[runtime.load_extractor({"type": name}) for name in pair] for pair in pairs]
    for title, path in {
        "As it is": video,
        "Still": write_still_camera(video, directory / "still.mkv"),
    }.items():
        seconds = []
        for pair in extractors:
            start_time = time.process_time()
            list(extract_features([Media.probe(path, MAX_SEGMENTS)], pair, runtime))
            seconds.append(time.process_time() - start_time)
        print(
            f"{title}: clap and siglip {seconds[0]:.1f} CPU seconds, clap-windows and siglip-changes "
            f"{seconds[1]:.1f}: {seconds[0] / seconds[1]:.1f}x."
        )


def measure_peak_megabytes(*arguments: object) -> float:
    command = [sys.executable, "-m", "avvp_zoo", *map(str, arguments)]
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet), 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed.")
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure_memory(directory: Path) -> None:
    videos = [write_video(directory / f"{minutes}.mkv", 60 * minutes) for minutes in (3, 30)]
    for title, options in MEMORY_CASES.items():
        short, long = (
            measure_peak_megabytes("extract", v, "--out", directory / title, *options) for v in videos
        )
        print(f"{title}: {short:,.0f} MB at peak for 3 min, {long:,.0f} MB for 30: {long / short:.2f}x.")


def measure_throughput(directory: Path) -> None:
    """Two sizes of job, so that their difference leaves out the start-up."""
    scale = 1 if choose_device().type == "cpu" else 50
    cases = {
        "CLAP and ViT-L/14": ([], 3 * scale),
        "no network": (MEMORY_CASES["log-mel and raw frames"], 30 * scale),
    }
    for size in [(320, 240), (1920, 1080)]:
        video = write_video(directory / "source.mkv", 10, 25, size)
        for title, (options, count) in cases.items():
            seconds = []
            for copies in (count, 2 * count):
                with tempfile.TemporaryDirectory() as job:
                    for index in range(copies):
                        shutil.copy(video, Path(job, f"{index}.mkv"))
                    command = [sys.executable, "-m", "avvp_zoo", "extract", job, "--out", job, *options]
                    seconds.append(
                        measure_median_seconds(
                            partial(subprocess.run, command, check=True, capture_output=True), 1
                        )[0]
                    )
            speed = 10 * count / (seconds[1] - seconds[0])
            print(f"{size[0]}x{size[1]}, {title}: {speed:.1f} s of video a second, after the start-up.")


@torch.no_grad()
def time_fc2() -> None:
    device = choose_device()
    keep_freed_memory()
    for frames, size in [(16, 224), (2, 32)]:
        inputs = {
            "audio": InputSpec("audio", (96, 64)),
            "visual": InputSpec("visual", (frames, size, size, 3)),
        }
        spec = DataSpec([row.name for row in LLP_CLASSES], inputs)
        model = build_model(load_config("fc2_custom").model, spec).eval().to(device)
        pixels = torch.randint(256, (1, 1, *inputs["visual"].shape), dtype=torch.uint8, device=device)
        clip_inputs = {"audio": [torch.randn(1, 1, 96, 64, device=device)], "visual": [pixels]}
        batch = Batch(["clip"], clip_inputs, torch.ones(1, 1, dtype=torch.bool, device=device))
        # Decoding copies the result to the host, so a GPU has finished when the clock stops.
        seconds, _ = measure_median_seconds(partial(model, batch, mode="predict"), 31)
        print(
            f"FC2, {sum(p.numel() for p in model.parameters()):,} parameters, {frames} frames of "
            f"{size}x{size}: {1000 * seconds:.1f} ms a clip, in fp32 on {device}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help="rate, clip, memory, still or fc2 (default: all)"
    )
    parser.add_argument("--video", type=Path, help="a real video of ten seconds")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        # Memory comes first: a child's peak starts from the size of the process that spawns it.
        sections: dict[str, Callable[[], None]] = {
            "memory": lambda: measure_memory(Path(directory)),
            "rate": lambda: measure_throughput(Path(directory)),
            "clip": lambda: time_clip(args.video or write_video(Path(directory, "10.mkv"), 10)),
            "still": lambda: time_still_camera(
                args.video or write_video(Path(directory, "10.mkv"), 10), Path(directory)
            ),
            "fc2": time_fc2,
        }
        if unknown := set(args.sections) - sections.keys():
            parser.error(f"there is no section {min(unknown)!r}")
        for name, section in sections.items():
            if name in (args.sections or sections):
                section()


if __name__ == "__main__":
    main()
