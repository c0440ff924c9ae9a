"""The published files of each dataset, with their hosts and checksums."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from avvp_zoo.data.datasets.lfav import STREAMS
from avvp_zoo.data.datasets.unav100 import ANNOTATION_FILE
from avvp_zoo.data.datasets.uwav import CLASS_TABLES
from avvp_zoo.data.downloads.hosts import DriveDirectory, DriveFile, GitHubDirectory, Host, HubDataset


@dataclass(frozen=True)
class Annotation:
    host: Host
    path: str  # under the data root
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


@dataclass(frozen=True)
class Archive:
    host: Host
    name: str
    patterns: tuple[str, ...]  # patterns under the data root, each matching one file per video
    sha256: str | None = None  # pinned, if known

    @property
    def needs_unpacking(self) -> bool:
        """False for an HDF5 file, which is read as published."""
        return self.patterns != (self.name,)


@dataclass(frozen=True)
class Release:
    terms: str
    video_count: int
    annotations: tuple[Annotation, ...]
    archives: tuple[Archive, ...]
    optional_files: tuple[Annotation, ...] = ()  # fetched only for a config that reads them
    # The download page by pattern, for files whose archive format the authors do not state.
    manual_downloads: Mapping[str, str] = field(default_factory=dict)
    default_feature_sets: tuple[str, ...] = ("standard",)  # fetched by default
    extra_feature_sets: tuple[str, ...] = ()


_HAN = GitHubDirectory("YapengTian/AVVP-ECCV20", "fde56118f2c2e7c19188dfefa2569a37b70054fe", "data")
_VALOR = HubDataset("NTUBarista/valor_features")
_UNAV_FEATURES = DriveDirectory("1xcNnXLVfd7cJEoGUvJYHerCXQnKFoPS-")
_LLP_TABLES = {
    "dataset_full": (407_483, "89f112ffc602279c87cc2b2040c4cd42eaf163a9d7e61cf4e74250a343d21e56"),
    "train": (341_164, "bbeb83e8af46a85075216b213d3464f92dd4ab71468c852ae454b82cc745c0a4"),
    "val_pd": (23_349, "1811813b54c5f43c3be0a97bd0971cfb8a93818ca7b3ab96cdc7f4ac37ef37a6"),
    "test_pd": (43_014, "3f7a2b040e3b67c15d08efef25002bf8c5b2320f11049eb99ae0eb2d62f8eb9b"),
    "eval_audio": (134_355, "d5435664668bec6e7eafb39059d2f424ed2682f6b55395262fc3cb691b7d0778"),
    "eval_visual": (83_874, "e2274af694f3f27e38b840e0cd91a9d8d9ac85280f193e90828d26b22db69abe"),
}
_LEAP = GitHubDirectory("jasongief/LEAP", "fd4a8f5f79407daa2b0e94e79d31d51204e95272", "glove/6B/300d")
_GLOVE = (35_738, "7e936f2e6cbbc0288c9d16c2d7e7caa0b0e11c248f3f84fec7893b61f5b74eba")
_UWAV = HubDataset("NTUBarista/uwav_features")
# EviPLS's authors give this revision and its checksums (Jacksonwuhu/EviPLS, assets/unav_manifest.json).
_UWAV_PINNED = HubDataset(_UWAV.repository, "71dcb419fb8ff88ce289b396470abdf8b597f27e")
_UWAV_CHECKSUMS = {
    "UnAV_CLAP.zip": "09c162c9efb0944ef25d2c84151533dd60bff3314eb4067b90f6da6a36d06484",
    "UnAV_CLIP.zip": "3987fa662687776c8cd68af78023038397b5cdfd1461972c72d800f553c1fd19",
}
_LFAV_TABLES = {
    "train_audio_weakly": (122_515, "5247e1770f3b89a49e2f4970700bd9c487ae0551fe505cdade35325b9a05f8ee"),
    "train_visual_weakly": (114_930, "3714265bff66836d970183b876ee7d1e0b853190e4cbaddc0ef4b9a0231a06d1"),
    "train_weakly": (140_883, "c7c99d7d92f3eca16fa4816803899e514fa167ba31eca6928918832add70c6e9"),
    "val_audio": (103_893, "862d34f616ee922659c524f55d5073a4eecf961bdb4b14be0b8445659a74ecad"),
    "val_audio_weakly": (17_092, "ae2009da8911beb5b2f652f3d7b9651a58981982c18bdce809abbae50fc5fd3b"),
    "val_visual": (99_270, "ef0deb199a1f71261b6ed96e33a2622c06a998789a13d5f68a14dcb5f46cc9ee"),
    "val_visual_weakly": (15_464, "0903fcfac5c7cdadeccc2dc98143bc9f096adffc6c6745bbab5d24f4ea5ef142"),
    "val_weak_av": (19_159, "13a520bf66b7ee3f6a31a95652432c8b1a0dc72dce437606cea9bf656579aa28"),
    "test_audio": (227_504, "1096afbaefce500187071b14cd246122187847960d101b48afd32a2ac4dd56cf"),
    "test_audio_weakly": (34_670, "6dee89421ed8f9e096536235b277d00ae85243ff14be6517683f0efa9e9a39c2"),
    "test_visual": (202_097, "b6b3dc5c7656cebfb1ee27e7362e55ea1cff8a2f87218cef92c5e43768951a9b"),
    "test_visual_weakly": (31_687, "5a271e62c0a2d9e76478bca66d89f1528d96cca874bf2d20e474b36242777442"),
    "test_weak_av": (39_195, "e0313f241c8c6e81353c9fa2592550800ea74c4676cd34b7f93b27b0c52ae86e"),
}
_LFAV_FEATURES = {
    "vggish": DriveFile("1bvTBotLHnPGIeIAkkgMWK7wcWjZ5xbfo"),
    "res18": DriveFile("14p4jgDo-tteeZPzRBbEq1982tT-uxviZ"),
    "r2plus1d_18": DriveFile("1FfLpS0PLPXNJ28SqqYLb_vBATlUWnDvK"),
}
_AVE = GitHubDirectory("YapengTian/AVE-ECCV18", "93f843fed72fb17394df76330df958b0c2dbde76", "data")
_AVE_TABLES = {
    "Annotations.txt": (144_287, "0d24a9ec5cd4ceb779ebd83d74e83ec8e55c5e468cede3f320fb57346c9dd321"),
    "train_order.h5": (28_856, "a216fcdd02782ba9d10c9ea79116120eb3be467740e58290e1b340d42a590456"),
    "val_order.h5": (5_360, "5692aec0efb30e4efa49a867a902c1993b4c88a7d3ec19879349e540e7a5d9ca"),
    "test_order.h5": (5_360, "f9bb79defc1f784ca5dda9cdd3ee52af6d24ccb399a1cfab6bf0d373f5681076"),
    "labels_noisy.h5": (22_792, "1cc2b29e7104d4da26be06b6ff2260d9392cd1d93a096c77efd938843b4ebde1"),
}
_AVE_BACKGROUND_AUDIO = "d29b6efa4c985746a1d5205423c6f01bf02cf475af40c2620e4df9260d84c5f4"


def _make_uwav_archives(host: Host, dataset: str) -> list[Archive]:
    names = [f"{dataset}_{model}.zip" for model in ("CLAP", "CLIP")]
    return [
        Archive(host, name, (f"{directory}/*.npy", table), _UWAV_CHECKSUMS.get(name))
        for name, (directory, table) in zip(names, CLASS_TABLES.items())
    ]


def _make_lfav_annotation(name: str, size: int, sha256: str) -> Annotation:
    split = name.partition("_")[0]
    host = GitHubDirectory(
        "GeWu-Lab/LFAV", "e17ad4d8d42355f568f2c0248476cc5ea07bbb1f", f"LFAV_dataset/{split}"
    )
    return Annotation(host, f"{split}/{name}.csv", size, sha256)


def _make_hdf5_file(host: Host, name: str, sha256: str | None = None) -> Archive:
    return Archive(host, name, (name,), sha256)


RELEASES = {
    "llp": Release(
        terms=(
            "LLP is by Tian, Li and Xu (ECCV 2020), whose repository is under GPL-3.0. The CLIP and CLAP "
            "files are by Lai, Chen and Wang (VALOR, NeurIPS 2023), whose repository is under MIT. "
            "The videos remain their owners' property."
        ),
        video_count=11_849,
        annotations=tuple(
            Annotation(_HAN, f"AVVP_{name}.csv", *size_and_sha256)
            for name, size_and_sha256 in _LLP_TABLES.items()
        ),
        archives=(
            Archive(
                DriveFile("10CeaI1G9uIyz5dKnd7XTeH9-qOehC7CL"),
                "feats.zip",
                ("feats/vggish/*.npy", "feats/res152/*.npy", "feats/r2plus1d_18/*.npy"),
            ),
            Archive(_VALOR, "CLIP.zip", ("CLIP/features/*.npy", "CLIP/segment_pseudo_labels/*.npy")),
            Archive(_VALOR, "CLAP.zip", ("CLAP/features/*.npy", "CLAP/segment_pseudo_labels/*.npy")),
            *_make_uwav_archives(_UWAV, "LLP"),
        ),
        optional_files=(Annotation(_LEAP, "llp_label_glove_embeddings.pt", *_GLOVE),),
        manual_downloads={
            "LSLD/CLAP/*.npy": DriveFile("12U0DFxbZG0IQTbsXFi5XTYi87z59Zlg7").page_url,
            "LSLD/CLIP/*.npy": DriveDirectory("1JcOT_Pm17MAb-wQERXOCLQqoyT9nObJL").page_url,
        },
        default_feature_sets=("standard", "clip_clap"),
        extra_feature_sets=("uwav",),
    ),
    "unav100": Release(
        terms=(
            "UnAV-100 is by Geng et al. (CVPR 2023). Its licence is reported as CC BY 4.0 on "
            "unav100.github.io and as CC BY-NC-SA 4.0 (no commercial use) on Hugging Face: read both. "
            "The videos remain their owners' property."
        ),
        video_count=10_790,
        annotations=(
            Annotation(
                DriveDirectory("1X4eoCPPtqi0_IKd2JGOv_q383xd27Ybb"),
                ANNOTATION_FILE,
                2_991_422,
                "2fdfc587ad36fc405496b5520d967b5df54b2d82027d16d69e968b5cf04d3dba",
            ),
        ),
        archives=(
            Archive(_UNAV_FEATURES, "audio_features_vggish.tar.gz", ("av_features/*_vggish.npy",)),
            Archive(_UNAV_FEATURES, "visual_features_i3d_rgb.tar.gz", ("av_features/*_rgb.npy",)),
            Archive(_UNAV_FEATURES, "visual_features_i3d_flow.tar.gz", ("av_features/*_flow.npy",)),
            *_make_uwav_archives(_UWAV_PINNED, "UnAV"),
        ),
        extra_feature_sets=("uwav",),
    ),
    "lfav": Release(
        terms=(
            "LFAV is by Hou, Li, Tian and Hu (ACM TOMM 2024). Its README gives CC BY-NC 4.0 (no commercial "
            "use), and its licence file MIT: read both. The videos remain their owners' property."
        ),
        video_count=5_175,
        annotations=tuple(
            _make_lfav_annotation(name, *size_and_sha256) for name, size_and_sha256 in _LFAV_TABLES.items()
        ),
        # The authors give only links, so these file names are assigned here.
        archives=tuple(
            Archive(_LFAV_FEATURES[stream], f"lfav_{stream}.zip", (f"{directory}/*.npy",))
            for stream, (_, directory, _) in STREAMS.items()
        ),
    ),
    "ave": Release(
        terms=(
            "AVE is by Tian, Shi, Li, Duan and Xu (ECCV 2018), whose repository has no licence and asks for "
            "a citation. The videos remain their owners' property."
        ),
        video_count=4_143,
        annotations=tuple(
            Annotation(_AVE, name, *size_and_sha256) for name, size_and_sha256 in _AVE_TABLES.items()
        ),
        archives=(
            _make_hdf5_file(DriveFile("1F6p4BAOY-i0fDXUOhG7xHuw_fnO5exBS"), "audio_feature.h5"),
            _make_hdf5_file(DriveFile("1hQwbhutA3fQturduRnHMyfRqdrRHgmC9"), "visual_feature.h5"),
            _make_hdf5_file(_AVE, "audio_feature_noisy.h5", _AVE_BACKGROUND_AUDIO),
            _make_hdf5_file(DriveFile("1I3OtOHJ8G1-v5G2dHIGCfevHQPn-QyLh"), "visual_feature_noisy.h5"),
        ),
    ),
}
