"""Finding the pattern of file names that differ from NAME.npy."""

from collections import Counter

from avvp_zoo.data.importing.sources import list_feature_files
from avvp_zoo.data.layout.sample import StreamSample, select_evenly

_MAX_PROBED_NAMES = 8
_METADATA_MARKERS = ("_fps.", "_timestamps_ms.")  # video_features writes these beside its features


def find_name_patterns(sample: StreamSample, stems: list[str]) -> list[str]:
    """Return each pattern, such as `{name}_rgb.npy`, that matches most of `stems` in place of NAME.npy."""
    missing_stems = [stem for stem in stems if not sample.files.get_path(stem).exists()]
    if len(missing_stems) <= len(stems) / 2:
        return []
    filenames = set(list_feature_files(sample.directory))
    candidates = {
        filename.replace(stem, "{name}", 1)
        for stem in select_evenly(missing_stems, _MAX_PROBED_NAMES)
        for filename in filenames
        if stem in filename and not any(marker in filename for marker in _METADATA_MARKERS)
    }
    counts = Counter(
        {
            pattern: sum(pattern.replace("{name}", stem) in filenames for stem in missing_stems)
            for pattern in sorted(candidates)
        }
    )
    return [pattern for pattern, count in counts.most_common() if count > len(missing_stems) / 2]
