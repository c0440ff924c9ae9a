"""Frozen text encoders. Each maps N prompts to (N, E) embeddings of unit length.

`get_width` returns E without downloading or loading any weights, or None if that is not possible.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.registry import MODELS
from avvp_zoo.utils import pretrained
from avvp_zoo.utils.reading import read_json

_BATCH_SIZE = 64
_CLAP_WIDTH = 512  # of all of LAION's models
_SIGLIP_BASE_WIDTH = 768


def _read_local_config(model: str) -> dict[str, Any] | None:
    """Return the config of a `transformers` model in a local directory, or None for a name on the Hub."""
    directory = Path(pretrained.find_local_weights(model) or model)
    if not (directory.is_absolute() or directory.is_dir()):
        return None
    if not (config_path := directory / "config.json").is_file():
        raise AVVPError(f"Cannot load the weights {model}: {config_path} does not exist. Check that path.")
    return read_json(config_path)


@MODELS.register_module()
class CLIPText:
    """Embeds prompts as unit vectors with the text encoder of an OpenCLIP model.

    Args:
        model: The name of an OpenCLIP architecture.
        pretrained: One of that architecture's OpenCLIP tags, or a local file of weights.
    """

    def __init__(self, model: str = "ViT-L-14-quickgelu", pretrained: str = "openai") -> None:
        self.weights = model, pretrained

    def get_width(self) -> int | None:
        import open_clip

        model, _ = self.weights
        if ":" in model:  # Its config is in a repository.
            return None
        if (config := open_clip.get_model_config(model.replace("/", "-"))) is None:
            raise AVVPError(
                f"OpenCLIP has no model {model!r}. {suggest_name(model, open_clip.list_models())}"
            )
        return config["embed_dim"]

    @torch.no_grad()
    def __call__(self, prompts: list[str]) -> Tensor:
        model, tokenizer = pretrained.load_open_clip(*self.weights)
        batches = tokenizer(prompts).split(_BATCH_SIZE)
        return torch.cat([model.encode_text(batch, normalize=True) for batch in batches])


@MODELS.register_module()
class SigLIPText:
    """Embeds prompts as unit vectors with SigLIP's text encoder.

    Args:
        model: A model's name on the Hugging Face Hub, or a local directory.
    """

    def __init__(self, model: str = "google/siglip-base-patch16-224") -> None:
        self.model = model

    def get_width(self) -> int | None:
        if (config := _read_local_config(self.model)) is None:
            return _SIGLIP_BASE_WIDTH if self.model.startswith("google/") and "-base-" in self.model else None
        text_config = config.get("text_config", {})
        return text_config.get("projection_size") or text_config.get("hidden_size", _SIGLIP_BASE_WIDTH)

    @torch.no_grad()
    def __call__(self, prompts: list[str]) -> Tensor:
        model, tokenizer = pretrained.load_siglip(self.model)
        # It was trained on padded sequences, and reads the last position.
        length = model.config.text_config.max_position_embeddings
        prompts = [prompt.lower() for prompt in prompts]  # SigLIP 2's tokenizer leaves this to its caller.
        tokens = tokenizer(prompts, padding="max_length", max_length=length, truncation=True)["input_ids"]
        pooled = [model.text_model(batch).pooler_output for batch in torch.tensor(tokens).split(_BATCH_SIZE)]
        return F.normalize(torch.cat(pooled), dim=-1)


@MODELS.register_module()
class SigLIP2Text(SigLIPText):
    """Embeds prompts as unit vectors with SigLIP 2's text encoder.

    Args:
        model: A model's name on the Hugging Face Hub, or a local directory.
    """

    def __init__(self, model: str = "google/siglip2-base-patch16-224") -> None:
        super().__init__(model)


def _embed_with_clap(model: Any, tokenizer: Any, prompts: list[str]) -> Tensor:
    order = torch.tensor([len(prompt) for prompt in prompts]).argsort(stable=True)
    pooled = []
    for indices in order.split(_BATCH_SIZE):  # Prompts of similar length need little padding.
        batch = [prompts[index] for index in indices]
        tokens = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        pooled.append(model.text_model(tokens["input_ids"], tokens["attention_mask"]).pooler_output)
    return F.normalize(model.text_projection(torch.cat(pooled)[order.argsort()]), dim=-1)


@MODELS.register_module()
class CLAPText:
    """Embeds prompts as unit vectors with the text encoder of LAION's CLAP.

    Args:
        model: A model's name on the Hugging Face Hub, or a local directory.
    """

    def __init__(self, model: str = "laion/clap-htsat-fused") -> None:
        self.model = model

    def get_width(self) -> int | None:
        if (config := _read_local_config(self.model)) is None:
            return _CLAP_WIDTH if self.model.startswith("laion/") else None
        return config.get("projection_dim", _CLAP_WIDTH)

    @torch.no_grad()
    def __call__(self, prompts: list[str]) -> Tensor:
        model, processor = pretrained.load_clap(self.model)
        return _embed_with_clap(model, processor.tokenizer, prompts)


@MODELS.register_module()
class LaionCLAPText:
    """Embeds prompts as `CLAPText` does, from a checkpoint in the `laion-clap` library's format.

    Args:
        checkpoint: A local file of weights. By default the checkpoint that VALOR used is downloaded.
    """

    def __init__(self, checkpoint: str | None = None) -> None:
        self.checkpoint = checkpoint

    def get_width(self) -> int | None:
        return None if self.checkpoint else _CLAP_WIDTH

    @torch.no_grad()
    def __call__(self, prompts: list[str]) -> Tensor:
        return _embed_with_clap(*pretrained.load_laion_clap_text(self.checkpoint), prompts)


@MODELS.register_module()
@dataclass
class ClassTable:
    """Reads a precomputed embedding for each class from a file, in place of running a text encoder.

    It cannot embed other prompts.

    Args:
        file: A `.npy` or `.pt` file with one row for each class, in the dataset's order. The path is
            relative to the data root.
        width: The width that the rows must have. By default any is accepted.
    """

    file: str
    width: int | None = None

    def __call__(self, prompts: list[str]) -> Tensor:
        raise AVVPError(
            f"This model needs embeddings of arbitrary prompts, but the ClassTable {self.file} has only one "
            "row for each class. Set text_encoders to a text encoder, such as CLIPText or CLAPText."
        )
