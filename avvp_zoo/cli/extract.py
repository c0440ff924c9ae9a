import argparse
from pathlib import Path

from avvp_zoo.cli.options import add_device, add_imports

DESCRIPTION = (
    "Extract audio and visual features from videos with pretrained networks, one row for each segment. The "
    "features are saved in the data root as features/audio/NAME.npy and features/visual/NAME.npy, together "
    "with the extractor config, which records the extractors and their arguments. Videos that are already "
    "done are skipped. The networks' weights are downloaded on first use."
)
EXAMPLES = (
    "avvp extract videos --out data/mine",
    "avvp extract videos --out data/mine --audio clap --visual clip:ViT-B-32",
    "avvp extract recordings --out data/sounds --visual none --segment-seconds 0.5",
)


def add_extractor_options(parser: argparse.ArgumentParser, default_audio: str, default_visual: str) -> None:
    """Add the extractors' flags. The help text shows `default_audio` and `default_visual`."""
    group = parser.add_argument_group("feature extractors")
    add = group.add_argument
    add(
        "--audio", action="append", metavar="EXTRACTOR",
        help="the audio extractor: clap, clap-windows, clap-tokens, laion-clap, laion-clap-tokens, vggish, "
        "hf:MODEL, log-mel, the AudioSet taggers yamnet and tagger:MODEL, or none for no audio features. "
        f"Repeat the flag to concatenate the features of several (default: {default_audio})",
    )  # fmt: skip
    add(
        "--visual", action="append", metavar="EXTRACTOR",
        help="the visual extractor: clip (ViT-L/14), clip:MODEL, siglip, siglip2, siglip-changes, r2plus1d, "
        "resnet152, hf:MODEL, frames, or none for no visual features. Settings follow the name, as in "
        "frames:size=64,frames=4. Repeat the flag to concatenate the features of several (default: "
        f"{default_visual})",
    )  # fmt: skip
    add(
        "--audio-track", type=int, metavar="N",
        help="the audio track to read, counted from 1 (default: the main track or, if that is silent, the "
        "first that is not)",
    )  # fmt: skip
    add_imports(group)
    add_device(group)
    add(
        "--precision", choices=["auto", "fp32", "bf16"], default="auto",
        help="the precision that the extractors run in; auto uses bf16 if the hardware supports it natively, "
        "and fp32 otherwise (default: auto)",
    )  # fmt: skip
    add(
        "--batch-size", type=int, metavar="SECONDS",
        help="the seconds of video in one batch of an extractor (default: 10 on a CPU, 64 on a GPU)",
    )  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("videos", nargs="+", metavar="VIDEOS", help="video or audio files, or directories that contain them")
    add(
        "--out", type=Path, required=True, metavar="DIR",
        help="the data root; the features are saved in DIR/features",
    )  # fmt: skip
    add(
        "--preset", choices=["default", "llp", "valor"], default="default",
        help="the extractors to use where --audio or --visual is not given: default is CLAP and CLIP "
        "ViT-L/14, llp is VGGish, ResNet-152 and R(2+1)D as in LLP's standard features, and valor is the "
        "features that VALOR++ reads (default: default)",
    )  # fmt: skip
    add(
        "--segment-seconds", type=float, default=1.0, metavar="SECONDS",
        help="the length of a segment, which gets one row of features (default: 1.0)",
    )  # fmt: skip
    add_extractor_options(parser, "that of --preset, normally clap", "that of --preset, normally clip")
    add = parser.add_argument_group("parallel extraction").add_argument
    add(
        "--workers", type=int, metavar="N",
        help="the number of processes that decode videos (default: up to 16, leaving two cores free; none "
        "for a small job)",
    )  # fmt: skip
    add(
        "--launcher", choices=["none", "pytorch", "slurm", "mpi"],
        help="the tool that started several copies of this command, which then divide the videos among them; "
        "pytorch means torchrun (default: none, a single process)",
    )  # fmt: skip


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.data.features.extractor_config import replace_segment_seconds
    from avvp_zoo.extraction.choices import resolve_extractor_config
    from avvp_zoo.extraction.extract import extract_videos
    from avvp_zoo.extraction.pipeline import Runtime
    from avvp_zoo.extraction.shards import init_shard

    extractor_config = replace_segment_seconds(
        resolve_extractor_config(args.audio, args.visual, args.preset), args.segment_seconds
    )
    with init_shard(args.launcher) as (rank, world_size):
        runtime = Runtime.from_options(args.device, args.precision, args.batch_size)
        status = extract_videos(
            args.videos, args.out, extractor_config, runtime, rank, world_size, args.workers, args.audio_track
        )
        print(
            f"{f'Rank {rank}: ' if world_size > 1 else ''}{len(status.done):,} extracted, "
            f"{len(status.skipped):,} already done, {len(status.failed):,} failed, "
            f"in {args.out / 'features'}."
        )
    status.raise_if_any_failed()
