"""Loading pretrained networks on the CPU. Missing weights are an error, never a random model.

A file or directory under $AVVP_WEIGHTS replaces the download of the same name. Extractor configs and
checkpoints keep the public name, so they work on machines with and without the copy.
"""

import logging
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from avvp_zoo.errors import AVVPError, format_truncated_list, suggest_name, summarize_error
from avvp_zoo.utils import laion_conversion
from avvp_zoo.utils.devices import fork_random_state
from avvp_zoo.utils.paths import get_cache_dir
from avvp_zoo.utils.safe_loading import load_tensors

_VALOR_CLAP = ("lukewys/laion_clap", "630k-fusion-best.pt")
_ROBERTA = "FacebookAI/roberta-base"
_VGGISH_FILE = "vggish.pth"
_VGGISH_URL = "https://github.com/harritaylor/torchvggish/releases/download/v0.1/vggish-10086976.pth"
_YAMNET_FILE = "yamnet.tflite"
_YAMNET_URL = (
    "https://raw.githubusercontent.com/tensorflow/tflite-support/dd3362ea685bb7ab1f7268c81ec567d3b720ae57/"
    "tensorflow_lite_support/cc/test/testdata/task/audio/yamnet_audio_classifier_with_metadata.tflite"
)
_YAMNET_SHA256 = "10c95ea3eb9a7bb4cb8bddf6feb023250381008177ac162ce169694d05c317de"


def find_local_weights(*names: str) -> str | None:
    """Return the path of the first of `names` that exists under $AVVP_WEIGHTS."""
    if not (weights_dir := os.environ.get("AVVP_WEIGHTS")):
        return None
    return next((str(path) for name in names if (path := Path(weights_dir, name)).exists()), None)


@contextmanager
def _configure_libraries_for_loading() -> Iterator[None]:
    """Suppress logging and reject remote code while loading, then restore the global state."""
    from transformers import dynamic_module_utils
    from transformers.utils import logging as transformers_logging

    root = logging.getLogger()
    disabled_level = root.manager.disable
    handlers = list(root.handlers)
    had_progress_bars = transformers_logging.is_progress_bar_enabled()
    remote_code_timeout = dynamic_module_utils.TIME_OUT_REMOTE_CODE
    logging.disable(logging.ERROR)
    transformers_logging.disable_progress_bar()
    # Names also come from checkpoints. With this, transformers rejects remote code without a prompt.
    dynamic_module_utils.TIME_OUT_REMOTE_CODE = 0
    try:
        with warnings.catch_warnings(action="ignore"), fork_random_state():
            yield
    finally:
        dynamic_module_utils.TIME_OUT_REMOTE_CODE = remote_code_timeout
        if had_progress_bars:
            transformers_logging.enable_progress_bar()
        logging.disable(disabled_level)
        root.handlers[:] = handlers  # Logging through the root logger gives it one.


@contextmanager
def _wrap_load_errors(description: str, local_name: str, config_key: str | None) -> Iterator[None]:
    """Turn the hub clients' many errors into one that names the weights, and how to use a local copy."""
    try:
        with _configure_libraries_for_loading():
            yield
    except AVVPError:
        raise
    except Exception as error:
        cause = summarize_error(error)[:200]
        alternative = f", or give its path as the setting `{config_key}`" if config_key else ""
        hint = (
            "Check that path."
            if Path(local_name).is_absolute()
            else f"To use a local copy, put it at DIR/{local_name} and set AVVP_WEIGHTS=DIR{alternative}."
        )
        raise AVVPError(f"Cannot load the weights {description}: {cause}\n{hint}") from error


def load_open_clip(model: str, pretrained: str) -> tuple[Any, Any]:
    """Return the model and its tokenizer."""
    import open_clip
    from transformers import initialization

    if ":" not in model and open_clip.get_model_config(model.replace("/", "-")) is None:
        raise AVVPError(f"OpenCLIP has no model {model!r}. {suggest_name(model, open_clip.list_models())}")
    tag_config = {} if ":" in model else open_clip.get_pretrained_cfg(model.replace("/", "-"), pretrained)
    local_names = [str(Path(model, pretrained)) + suffix for suffix in (".safetensors", ".bin", ".pt")]
    # Randomly initializing ViT-L/14 takes longer than extracting a short video's features.
    with (
        _wrap_load_errors(f"{model} ({pretrained})", local_names[0], "pretrained"),
        initialization.no_init_weights(),
    ):
        network = open_clip.create_model(
            model,
            pretrained=find_local_weights(*local_names) or pretrained,
            require_pretrained=True,
            # The tag's config also applies to a local copy, and to a name without -quickgelu.
            force_quick_gelu=tag_config.get("quick_gelu", False),
            force_preprocess_cfg={
                key: tag_config[key] for key in ("mean", "std", "interpolation") if key in tag_config
            },
        )
        return network.eval(), open_clip.get_tokenizer(model)


def _load_transformer(model_class: Any, source: str) -> Any:
    from torch import nn

    model, loading_info = model_class.from_pretrained(
        source, output_loading_info=True, trust_remote_code=False, dtype="float32"
    )
    # wav2vec 2.0 uses its mask embedding only in pre-training, and is often published without it.
    missing_keys = sorted(key for key in loading_info["missing_keys"] if "masked_spec_embed" not in key)
    if missing_keys and all(key.startswith("pooler.dense.") for key in missing_keys):
        # A classifier such as ViT's reads the class token, so its checkpoint has no layer after that.
        model.pooler.dense = model.pooler.activation = nn.Identity()
    elif missing_keys:
        raise ValueError(f"they lack the tensor {format_truncated_list(missing_keys, 1)}")
    return model.eval()


def load_clap(name: str) -> tuple[Any, Any]:
    """Return the `transformers` model and its processor."""
    from transformers import ClapModel, ClapProcessor

    with _wrap_load_errors(name, name, "model"):
        source = find_local_weights(name) or name
        model = _load_transformer(ClapModel, source)
        return model, ClapProcessor.from_pretrained(source, trust_remote_code=False)


def load_siglip(name: str) -> tuple[Any, Any]:
    """Return the `transformers` model and its tokenizer."""
    from transformers import PreTrainedTokenizerFast, SiglipModel

    with _wrap_load_errors(name, name, "model"):
        source = find_local_weights(name) or name
        return _load_transformer(SiglipModel, source), PreTrainedTokenizerFast.from_pretrained(source)


def read_siglip_interpolation(name: str) -> str:
    """Return how the model's preprocessor resizes: `bicubic` for SigLIP 1, and `bilinear` for SigLIP 2."""
    from PIL.Image import Resampling
    from transformers.image_processing_base import ImageProcessingMixin

    with _wrap_load_errors(name, name, "model"):
        processor_config, _ = ImageProcessingMixin.get_image_processor_dict(find_local_weights(name) or name)
        return Resampling(processor_config.get("resample", Resampling.BICUBIC)).name.lower()


def load_audio_classifier(name: str) -> tuple[Any, Any]:
    """Return a `transformers` audio classifier and its feature extractor."""
    from transformers import AutoFeatureExtractor, AutoModelForAudioClassification

    with _wrap_load_errors(name, name, "model"):
        source = find_local_weights(name) or name
        model = _load_transformer(AutoModelForAudioClassification, source)
        return model, AutoFeatureExtractor.from_pretrained(source, trust_remote_code=False)


def load_yamnet(weights: str | None) -> tuple[Any, list[str]]:
    """Return a LiteRT interpreter and its labels, for Google's build of YAMNet or the file `weights`."""
    from torch.hub import download_url_to_file

    with _wrap_load_errors(weights or f"YAMNet ({_YAMNET_URL})", weights or _YAMNET_FILE, "weights"):
        try:
            from ai_edge_litert.interpreter import Interpreter
        except ModuleNotFoundError as error:
            raise AVVPError(
                f"YAMNet needs LiteRT ({error}). Install the extra with pip install '.[yamnet]'."
            ) from error

        if (path := weights or find_local_weights(_YAMNET_FILE)) is None:
            path = str(get_cache_dir("weights") / _YAMNET_FILE)
            if not Path(path).exists():
                download_url_to_file(_YAMNET_URL, path, _YAMNET_SHA256, progress=False)
        interpreter = Interpreter(path)
        interpreter.allocate_tensors()
        with zipfile.ZipFile(path) as archive:  # The model's file ends in an archive with its labels.
            return interpreter, archive.read("yamnet_label_list.txt").decode().splitlines()


def load_audio_encoder(name: str) -> tuple[Any, Any]:
    """Return a `transformers` model without any decoder, and its feature extractor."""
    from transformers import AutoFeatureExtractor, AutoModel

    with _wrap_load_errors(name, name, "model"):
        source = find_local_weights(name) or name
        model = _load_transformer(AutoModel, source)
        if model.main_input_name not in ("input_values", "input_features"):
            raise AVVPError(f"{name} is not an audio encoder. Choose one such as openai/whisper-tiny.")
        encoder = model.get_encoder() if model.config.is_encoder_decoder else model
        return encoder, AutoFeatureExtractor.from_pretrained(source, trust_remote_code=False)


def load_visual_backbone(name: str) -> tuple[Any, Any, int | None]:
    """Return a `transformers` model, its processor, and the frame count of a clip if it is a video model."""
    from transformers import VIDEO_PROCESSOR_MAPPING, AutoImageProcessor, AutoModel, AutoVideoProcessor

    with _wrap_load_errors(name, name, "model"):
        source = find_local_weights(name) or name
        model = _load_transformer(AutoModel, source)
        if not (model.main_input_name.startswith("pixel_values") or hasattr(model.config, "vision_config")):
            raise AVVPError(
                f"{name} is not an image or video backbone. Choose one such as facebook/dinov2-small."
            )
        config = getattr(model.config, "vision_config", model.config)
        if hasattr(config, "mask_ratio"):  # ViT-MAE drops random patches in evaluation mode too.
            config.mask_ratio = 0.0
        clip_length = getattr(config, "num_frames", None) or getattr(config, "frames_per_clip", None)
        if clip_length and type(model.config) in VIDEO_PROCESSOR_MAPPING:
            processor = AutoVideoProcessor.from_pretrained(
                source, trust_remote_code=False, do_sample_frames=False
            )
        else:
            processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        return model, processor, clip_length


def _load_state_dict(url: str, weights: str | None, local_name: str) -> dict[str, Any]:
    """Read the file `weights`, or `local_name` under $AVVP_WEIGHTS, or else `url` through torch's cache."""
    from torch import hub

    if path := weights or find_local_weights(local_name):
        return load_tensors(Path(path))
    # `hub.load_state_dict_from_url` cannot read files from before PyTorch 1.6 without running their pickle.
    cache_path = Path(hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not cache_path.exists():
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        sha256_prefix = cache_path.stem.rpartition("-")[2]  # Hub files are named NAME-PREFIX.pth.
        hub.download_url_to_file(url, str(cache_path), sha256_prefix, progress=False)
    return load_tensors(cache_path)


def load_torchvision(name: str, tag: str, weights: str | None) -> tuple[Any, Any]:
    """Return the network with the weights of `tag`, or of the file `weights`, and the tag's transforms."""
    from torchvision import models

    tagged_weights = models.get_model_weights(name)[tag]
    local_name = f"{name}.pth"
    with _wrap_load_errors(weights or f"{name} ({tagged_weights.url})", weights or local_name, "weights"):
        state_dict = _load_state_dict(tagged_weights.url, weights, local_name)
        network = models.get_model(name)
        network.load_state_dict(state_dict)
        return network.eval(), tagged_weights.transforms()


def load_vggish[Network](build_network: Callable[[dict[str, Any]], Network], weights: str | None) -> Network:
    """Return `build_network(state_dict)`, for torchvggish's weights or the file `weights`."""
    with _wrap_load_errors(weights or f"VGGish ({_VGGISH_URL})", weights or _VGGISH_FILE, "weights"):
        return build_network(_load_state_dict(_VGGISH_URL, weights, _VGGISH_FILE))


def _load_laion_clap(build_model: Callable[[dict[str, Any]], Any], checkpoint: str | None) -> Any:
    from huggingface_hub import hf_hub_download

    name = checkpoint or "/".join(_VALOR_CLAP)
    with _wrap_load_errors(name, name, "checkpoint"):
        path = Path(checkpoint or find_local_weights(name) or hf_hub_download(*_VALOR_CLAP))
        return build_model(laion_conversion.convert_state_dict(load_tensors(path, allow_numpy=True)))


def load_laion_clap_audio(checkpoint: str | None) -> tuple[Any, Any]:
    """Return the audio model of a `laion-clap` checkpoint, by default VALOR's, and its feature extractor."""
    from transformers import ClapFeatureExtractor

    model = _load_laion_clap(laion_conversion.build_audio_model, checkpoint)
    return model, ClapFeatureExtractor(frequency_min=50, frequency_max=14_000, truncation="fusion")


def load_laion_clap_text(checkpoint: str | None) -> tuple[Any, Any]:
    """Return the text model of a `laion-clap` checkpoint, by default VALOR's, and its tokenizer."""
    from transformers import AutoTokenizer

    model = _load_laion_clap(laion_conversion.build_text_model, checkpoint)
    with _wrap_load_errors(_ROBERTA, _ROBERTA, config_key=None):
        source = find_local_weights(_ROBERTA) or _ROBERTA
        # laion-clap truncates prompts to 77 tokens.
        return model, AutoTokenizer.from_pretrained(source, trust_remote_code=False, model_max_length=77)
