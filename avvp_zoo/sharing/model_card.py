"""The README of a published model: what it is, how to use it, its scores, its protocol and whom to cite."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from avvp_zoo.benchmark.published import describe_split_deviation
from avvp_zoo.benchmark.rescoring import describe_decoder
from avvp_zoo.benchmark.table_formats import escape_markdown, format_markdown_table
from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.locations import SOURCE_DIR
from avvp_zoo.data.features.extractor_config import format_extractor_config, get_published_extractor_config
from avvp_zoo.evaluation.score_table import list_caveats
from avvp_zoo.models.building import decodes_intervals
from avvp_zoo.registry import MODELS, is_registered

type Results = Mapping[str, Any]

LOCATION_PLACEHOLDER = "MODEL_DIRECTORY"  # An upload replaces it with the repository's address.
_CITATIONS = Path(__file__).with_name("citations.bib")
_FRONT_MATTER = {"library_name": "avvp_zoo", "tags": ["audio-visual-video-parsing", "pytorch"]}


def find_citations(config: str, dataset: str) -> list[str]:
    """Return the BibTeX entries tagged with a word of `config`, with `dataset`, or with `avvp_zoo`."""
    keywords = {*re.split(r"[_\W]+", config.lower()), dataset.lower(), "avvp_zoo"}
    entries = re.findall(r"^% (.+)\n(@[\s\S]+?\n\})", _CITATIONS.read_text(encoding="utf-8"), re.MULTILINE)
    return [entry for words, entry in entries if keywords & set(words.split())]


def _iter_usage_paragraphs(checkpoint: Checkpoint) -> Iterator[str]:
    location = LOCATION_PLACEHOLDER
    yield "## Use"
    can_predict = checkpoint.spec.recipe or get_published_extractor_config(checkpoint.config)
    commands = [f"avvp predict clip.mp4 --checkpoint {location}"] if can_predict else []
    has_features_dir = checkpoint.config["dataset"].get("features_dir")
    options = " --cfg-options dataset.features_dir=FEATURES_DIR" if has_features_dir else ""
    commands.append(f"avvp test {location} --data-root DIR{options}")
    yield "```bash\n" + "\n".join(commands) + "\n```"
    yield f'```python\nimport avvp_zoo\n\nmodel = avvp_zoo.load_model("{location}")\n```'
    user_code = checkpoint.user_code
    if user_code.files:
        paths = escape_markdown(", ".join(f"{SOURCE_DIR}/{name}" for name in sorted(user_code.files)))
        yield (
            f"It has code from outside avvp_zoo, in the files beside this card: {paths}. Loading neither "
            "downloads nor runs them. If prediction needs one, read it, and then name it with `--import`."
        )
    elif plugins := checkpoint.get_plugin_names():
        yield (
            f"It was trained with code from outside avvp_zoo: {escape_markdown(', '.join(plugins))}. Loading "
            "runs no code, so if prediction needs that code, get its module and name it with `--import`."
        )
    if user_code.accepted_changes:
        names = escape_markdown(", ".join(user_code.accepted_changes))
        yield f"**Note:** the code of {names} was changed after training."


def _iter_score_paragraphs(results: Results | None) -> Iterator[str]:
    yield "## Scores"
    splits = {split: results[split] for split in ("val", "test") if results and results.get(split)}
    if results is None or not splits:
        yield "No scores were recorded with these weights."
        return
    keys = dict.fromkeys(key for scores in splits.values() for key in scores)
    rows = [
        [key, *(f"{scores[key]:.1f}" if key in scores else "" for scores in splits.values())] for key in keys
    ]
    yield "These are in percent, from one run."
    yield format_markdown_table([["Score", *splits], *rows]).strip()
    protocol = results["protocol"]
    notes = [
        *list_caveats(protocol),
        describe_split_deviation(protocol["dataset"]["type"], protocol["videos"]),
    ]
    yield from (f"**Note:** {escape_markdown(note)}." for note in notes if note)


def _iter_protocol_paragraphs(checkpoint: Checkpoint, results: Results | None) -> Iterator[str]:
    spec = checkpoint.spec
    meta = checkpoint.meta
    protocol = results["protocol"] if results else {}
    config_labels = {True: "the built-in one", False: "not a built-in config as it stands"}
    properties = {
        "Settings": config_labels.get(protocol.get("built_in")),  # type: ignore[arg-type]
        "Videos": ", ".join(f"{count:,} {split}" for split, count in protocol.get("videos", {}).items()),
        "Features": ", ".join(f"{name} ({stream.width})" for name, stream in spec.inputs.items()),
        "Feature set": protocol.get("replaced_features"),
        "Segment length": f"{spec.grid.seconds:g} s",
        "Extractors": format_extractor_config(spec.recipe) if spec.recipe else "not recorded",
        "Classes": ", ".join(spec.classes),
        "Decoder": describe_decoder(checkpoint.config["model"]["decoder"]),
        "Epoch": meta.get("epoch"),
        "Chosen on validation by": protocol.get("selection_metric"),
        "Labels by modality": "learned from" if spec.lineage.modality_labels else None,
        "Event times": f"learned from, in {len(spec.lineage.timed):,} videos" if spec.lineage.timed else None,
        "Seed": meta.get("seed"),
        "Precision": meta.get("precision"),
        "Parameters": meta.get("parameters") and f"{meta['parameters']:,}",
        "Parameters used in inference": (count := protocol.get("inference_parameters")) and f"{count:,}",
        "Versions": ", ".join(f"{name} {version}" for name, version in protocol.get("versions", {}).items()),
    }
    rows = [[name, str(value)] for name, value in properties.items() if value not in (None, "")]
    yield "## Protocol"
    yield format_markdown_table([["Item", "Value"], *rows]).strip()
    yield "`config.json` has every setting."


def render_model_card(checkpoint: Checkpoint, results: Results | None) -> str:
    config = str(checkpoint.meta.get("config", "model"))
    dataset = checkpoint.config["dataset"]["type"]
    modalities = checkpoint.spec.modalities
    event_kinds = "audio, visual and audio-visual" if len(modalities) == 2 else modalities[0]
    dataset_note = (
        ", with other features than its published ones"
        if checkpoint.config["dataset"].get("features_dir")
        else ""
    )
    decoder = checkpoint.config["model"]["decoder"]
    has_intervals = is_registered(MODELS, decoder) and decodes_intervals(decoder)
    output_note = "as scored intervals" if has_intervals else "in each segment of a video"
    paragraphs = [
        f"---\n{yaml.safe_dump(_FRONT_MATTER)}---",
        f"# {escape_markdown(config)}",
        f"This model detects {event_kinds} events {output_note}. It runs in "
        f"avvp_zoo, and its dataset is {escape_markdown(dataset)}{dataset_note}.",
        *_iter_usage_paragraphs(checkpoint),
        *_iter_score_paragraphs(results),
        *_iter_protocol_paragraphs(checkpoint, results),
        "## Citation",
        "```bibtex\n" + "\n\n".join(find_citations(config, dataset)) + "\n```",
    ]
    return "\n\n".join(paragraphs) + "\n"
