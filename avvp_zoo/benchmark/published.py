"""Test scores as papers report them. None was measured here."""

import statistics
from collections.abc import Mapping, Sequence
from decimal import ROUND_HALF_UP, Decimal
from typing import Literal, NamedTuple, get_args

from avvp_zoo.metrics.accuracy import ACCURACY
from avvp_zoo.metrics.fscore import AUDIO_VISUAL_SCORES, MAIN_SCORES
from avvp_zoo.metrics.segment_map import SEGMENT_MAP_SCORES

# The supervision of a model, from weakest to strongest.
Supervision = Literal[
    "video labels", "pseudo labels", "labels by modality", "event times", "pseudo labels as input"
]

_SUPERVISION_DESCRIPTIONS = {
    "video labels": "video labels alone",
    "pseudo labels": "with segment pseudo labels from CLAP and CLIP",
    "labels by modality": "with video-level labels by modality",
    "event times": "with event times, from another dataset or from validation",
    "pseudo labels as input": "with pseudo labels as input, which may carry test labels",
}
_STANDARD = "VGGish and ResNet-152"
_CLAP_CLIP = "CLAP and CLIP"
_I3D = "VGGish and I3D"
_RESNET_18 = "VGGish and ResNet-18"

_TENCATS = "arXiv 2509.04086v1"
_TABLE_1 = f"{_TENCATS}, Table I"
_TABLE_2 = f"{_TENCATS}, Table II"
_TABLE_3 = f"{_TENCATS}, Table III"
_UWAV = "arXiv 2505.09615"
_E_CMA = "a review of arXiv 2509.14097"
_PROTOCOL_UNKNOWN = "its protocol is not known"
_TEXT_UNKNOWN = "its test-time text source is not stated"
_INFERRED = "its source does not name the features, so they are inferred"

# The splits of the published experiments.
PUBLISHED_VIDEOS = {
    "LLP": {"train": 10_000, "test": 1_200},
    "UnAV100": {"train": 6_489, "test": 2_167},
    "LFAV": {"train": 3_721, "test": 968},
    "AVE": {"train": 3_339 + 178, "test": 402},  # with the videos that have no event
}
# The scores that papers report on these datasets. Their `mean` is one of those scores.
REPORTED_SCORES = {
    "LFAV": ["event/A", "event/V", "event/AV", "event/Type@AV", *SEGMENT_MAP_SCORES],
    "AVE": [ACCURACY],
}


class Setting(NamedTuple):
    """Scores compare fairly only within one setting."""

    features: str
    supervision: Supervision

    def __str__(self) -> str:
        return f"{self.features}, {_SUPERVISION_DESCRIPTIONS[self.supervision]}"

    def get_sort_key(self) -> tuple[bool, str, int]:
        return self.features != _STANDARD, self.features, get_args(Supervision).index(self.supervision)


def get_feature_name(dataset: str, feature_set: str) -> str:
    """Return the papers' name for the feature set that a dataset's `features` option selects."""
    if feature_set not in ("", "standard"):
        return _CLAP_CLIP
    return {"LLP": _STANDARD, "UnAV100": _I3D, "LFAV": _RESNET_18}.get(dataset, "its published features")


class PublishedResult(NamedTuple):
    name: str
    config: str  # the built-in config, or "" if there is none
    scores: dict[str, float]
    setting: Setting
    source: str
    caveat: str = ""


def _parse_scores(values: str, keys: Sequence[str]) -> dict[str, float]:
    # Some means end in exactly 5, and `sum` would round them one way or the other by Python's version.
    mean = statistics.mean(map(Decimal, values.split())).quantize(Decimal("0.1"), ROUND_HALF_UP)
    return dict(zip(keys, map(float, values.split()), strict=True)) | {"mean": float(mean)}


def _build_llp_results(
    features: str, supervision: Supervision, *rows: tuple[str, ...]
) -> list[PublishedResult]:
    setting = Setting(features, supervision)
    return [
        PublishedResult(name, config, _parse_scores(values, MAIN_SCORES), setting, *source)
        for name, config, values, *source in rows
    ]


# Each row has a name, a config, the ten scores, their source and any caveat. The scores are A, V, AV,
# Type@AV and Event@AV at the segment level, and then the same at the event level.
_LLP = [
    *_build_llp_results(
        _STANDARD, "video labels",
        ("HAN", "han_llp", "60.1 52.9 48.9 54.0 55.4 51.3 48.9 43.0 47.7 48.0", _TABLE_1),
        ("MGN", "mgn_llp", "60.8 55.4 50.0 55.1 57.6 52.7 51.8 44.4 49.9 50.0", _TABLE_1),
        ("MA", "ma_llp", "60.3 60.0 55.1 58.9 57.9 53.6 56.4 49.0 53.0 50.6", _TABLE_1),
        ("JoMoLD", "jomold_llp", "61.3 63.8 57.2 60.8 59.9 53.9 59.9 49.6 54.5 52.5", _UWAV),
        ("CMPAE", "cmpae_llp", "64.2 66.2 59.2 63.3 62.8 56.6 63.7 51.8 57.4 55.7", _TABLE_1),
        ("CoLeaF", "coleaf_llp", "64.2 67.1 59.8 63.8 61.9 57.1 64.8 52.8 58.2 55.5", _TABLE_1),
        ("CoLeaF, as UWAV quotes it", "coleaf_llp",
         "64.2 64.4 59.3 62.6 62.5 57.6 63.2 54.2 57.9 55.6", _UWAV),
    ),
    *_build_llp_results(
        _STANDARD, "pseudo labels",
        ("VALOR", "valor_llp", "61.8 65.9 58.4 62.0 61.5 55.4 62.6 52.2 56.7 54.2", _UWAV),
        ("LSLD", "", "62.7 67.1 59.4 63.1 62.2 55.7 64.3 52.6 57.6 55.2", _UWAV, _INFERRED),
        ("PPL", "", "65.9 66.7 61.9 64.8 63.7 57.3 64.3 54.3 59.9 57.9", _UWAV, _INFERRED),
        ("LEAP", "leap_llp", "64.8 67.7 61.8 64.8 63.6 59.2 64.9 56.5 60.2 57.4", _TABLE_1),
        ("LEAP, without MM-Pyramid", "",
         "62.7 65.6 59.3 62.5 61.8 56.4 63.1 54.1 57.8 55.0", _UWAV, _INFERRED),
    ),
    *_build_llp_results(
        _STANDARD, "event times",
        ("UWAV", "uwav_llp", "64.2 70.0 63.4 65.9 63.9 58.6 66.7 57.5 60.9 57.4", _UWAV),
    ),
    *_build_llp_results(
        _STANDARD, "pseudo labels as input",
        ("MUG", "", "65.4 66.5 59.9 63.9 64.7 59.5 63.9 55.3 59.6 57.7",
         "a summary of arXiv 2507.01384", f"some of its pseudo labels were corrected by hand; {_INFERRED}"),
    ),
    *_build_llp_results(
        _CLAP_CLIP, "video labels",
        ("CoLeaF, retrained", "coleaf_clip_clap_llp",
         "64.2 67.4 59.9 63.8 63.3 53.2 64.1 52.4 56.6 52.7", _TABLE_2),
        ("CATS on audio", "cats_audio_llp", "65.5 68.1 59.6 64.4 64.5 54.5 64.8 51.5 56.9 54.0", _TABLE_2),
        ("CATS on visual", "cats_visual_llp", "66.0 68.9 60.4 65.1 65.2 55.1 65.4 52.2 57.6 54.7", _TABLE_2),
        ("CATS", "cats_llp", "65.3 68.7 60.8 64.9 64.6 54.7 64.8 52.8 57.5 54.3", _TABLE_2),
    ),
    *_build_llp_results(
        _CLAP_CLIP, "pseudo labels",
        ("E-CMANet", "", "66.1 69.9 61.7 65.9 65.4 54.5 66.6 53.5 58.2 54.3", _E_CMA),
        ("VALOR++", "valor_plusplus_llp", "68.1 68.4 61.9 66.2 66.8 61.2 64.7 55.5 60.4 59.0", _TABLE_1),
        ("LSLD+", "lsld_llp", "68.7 71.3 63.4 67.8 68.2 61.5 67.4 55.9 61.6 60.6", _TABLE_1),
        ("NREP", "nrep_llp", "70.2 70.9 64.4 68.5 68.8 62.8 67.3 57.6 62.6 61.1", _TABLE_1),
    ),
    *_build_llp_results(
        _CLAP_CLIP, "event times",
        ("UWAV, on CLAP and CLIP", "", "68.9 72.3 65.6 68.9 68.3 63.5 68.7 59.6 63.9 62.4", _UWAV),
        ("EviPLS", "evipls_llp", "70.6 72.9 66.6 70.0 69.5 63.3 69.1 59.8 64.1 62.0",
         "its repository, Jacksonwuhu/EviPLS", "self-reported, and no paper was found"),
    ),
    *_build_llp_results(
        _CLAP_CLIP, "pseudo labels as input",
        ("BiT", "bit_llp", "74.2 73.4 62.5 70.1 74.1 61.6 69.5 53.5 61.5 62.1", _TABLE_2, _TEXT_UNKNOWN),
        ("TEn-CATS", "tencats_llp",
         "73.7 74.1 63.2 70.3 73.9 61.1 70.3 54.3 61.9 61.9", _TABLE_1, _TEXT_UNKNOWN),
    ),
]  # fmt: skip

_UNAV100 = [
    PublishedResult(
        name,
        config,
        _parse_scores(values, AUDIO_VISUAL_SCORES),
        Setting(_I3D, "video labels"),
        source,
        caveat,
    )
    for name, config, values, source, caveat in [
        ("HAN", "han_unav100", "35.0 41.4", _TABLE_3, _PROTOCOL_UNKNOWN),
        ("MA", "ma_unav100", "37.9 44.8", _TABLE_3, _PROTOCOL_UNKNOWN),
        ("JoMoLD", "jomold_unav100", "36.4 41.2", _TABLE_3, _PROTOCOL_UNKNOWN),
        ("CMPAE", "cmpae_unav100", "39.7 43.8", _TABLE_3, _PROTOCOL_UNKNOWN),
        ("CoLeaF", "coleaf_unav100", "41.5 47.8", _TABLE_3, _PROTOCOL_UNKNOWN),
        ("CATS", "tencats_unav100", "41.9 47.5", _TABLE_3, _PROTOCOL_UNKNOWN),
        ("E-CMANet", "", "41.8 47.4", _E_CMA, "its protocol, features and supervision are not known"),
    ]
]


def _build_lfav_result(name: str, config: str, values: str, caveat: str = "") -> PublishedResult:
    scores = _parse_scores(values, REPORTED_SCORES["LFAV"])
    scores["mean"] = scores["event/Type@AV"]
    return PublishedResult(
        name, config, scores, Setting(_RESNET_18, "labels by modality"), "LFAV's project page", caveat
    )


_LFAV = [
    _build_lfav_result("DHHN", "", "21.44 18.82 14.23 18.16 49.95 59.59 47.74 52.42"),
    _build_lfav_result(
        "HAN",
        "han_lfav",
        "20.96 24.13 18.07 20.87 48.27 63.26 47.42 52.98",
        "its three F-scores average 21.05",
    ),
    _build_lfav_result("CMPAE", "", "20.52 27.53 21.86 23.30 45.23 59.18 44.79 49.73"),
    _build_lfav_result("CM-PIE", "", "24.08 30.20 22.75 25.67 47.67 63.42 45.81 52.30"),
    _build_lfav_result("LFAV's own model", "", "25.36 32.44 26.61 28.14 51.66 64.10 50.11 55.29"),
]


def _build_ave_result(name: str, accuracy: str, supervision: Supervision) -> PublishedResult:
    scores = _parse_scores(accuracy, REPORTED_SCORES["AVE"])
    return PublishedResult(name, "", scores, Setting(_CLAP_CLIP, supervision), "UWAV (CVPR 2025), Table 2")


_AVE = [
    _build_ave_result("HAN", "75.3", "video labels"),
    _build_ave_result("VALOR", "80.4", "pseudo labels"),
    _build_ave_result("UWAV", "80.6", "event times"),
]

# By dataset type. Within each setting, the best mean is first.
PUBLISHED = {
    dataset: sorted(rows, key=lambda row: (row.setting.get_sort_key(), -row.scores["mean"]))
    for dataset, rows in {"LLP": _LLP, "UnAV100": _UNAV100, "LFAV": _LFAV, "AVE": _AVE}.items()
}


def get_published_results(config: str) -> list[PublishedResult]:
    """Return the results that papers report for a built-in config. An oracle config has its method's."""
    method = config.removesuffix("_oracle")
    return [row for rows in PUBLISHED.values() for row in rows if method and row.config == method]


def describe_split_deviation(dataset: str, videos: Mapping[str, int]) -> str:
    """Return a note if the video counts by split differ from those of the published experiments."""
    expected = PUBLISHED_VIDEOS.get(dataset, {})
    if all(videos.get(split, count) == count for split, count in expected.items()):
        return ""
    counts = f"{videos.get('train', 0):,} training and {videos.get('test', 0):,} test videos"
    return f"{counts}, not the published splits"
