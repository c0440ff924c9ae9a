"""Resolving a checkpoint location: a file, a work directory, a published directory or `hf://`."""

import re
from pathlib import Path
from typing import NamedTuple

from avvp_zoo.errors import AVVPError, summarize_error
from avvp_zoo.utils.paths import PathLike

BEST_FILENAME = "best.pth"  # in a work directory
WEIGHTS_FILENAME = "model.safetensors"  # These three make up a published directory.
CONFIG_FILENAME = "config.json"
CARD_FILENAME = "README.md"
SOURCE_DIR = "source"  # It is added if the model has user-defined code.


class HubAddress(NamedTuple):
    repository: str
    revision: str | None

    def get_url(self) -> str:
        return f"https://huggingface.co/{self.repository}" + (
            f"/tree/{self.revision}" if self.revision else ""
        )


def parse_hub_address(location: PathLike) -> HubAddress | None:
    """Parse `hf://OWNER/NAME[@REVISION]`. A `Path` keeps only one of the two slashes."""
    match = re.fullmatch(r"hf:/{1,2}([\w.-]+/[\w.-]+)(?:@([\w./-]+?))?/?", str(location).replace("\\", "/"))
    return HubAddress(match[1], match[2]) if match else None


def _download_model(address: HubAddress) -> Path:
    """Fetch the two files that make the model, and no other file of the repository."""
    from huggingface_hub import hf_hub_download

    try:
        snapshot_dir = Path(
            hf_hub_download(address.repository, CONFIG_FILENAME, revision=address.revision)
        ).parent
        # The directory is named after its commit, which pins both files to one revision.
        hf_hub_download(address.repository, WEIGHTS_FILENAME, revision=snapshot_dir.name)
    except Exception as error:  # The client raises many exception types.
        cause = summarize_error(error)
        raise AVVPError(
            f"Cannot download hf://{address.repository}: {cause}\nCheck that `avvp publish` made a "
            "repository of that name. For a private one, run `hf auth login` first."
        ) from error
    return snapshot_dir


def find_checkpoint(location: PathLike) -> Path:
    """Return the local path of a `.pth` file or a published directory."""
    if address := parse_hub_address(location):
        return _download_model(address)
    if str(location).startswith("hf:"):
        raise AVVPError(
            f"{location} is not a valid address on the Hugging Face Hub. Write it as hf://OWNER/NAME."
        )
    path = Path(location)
    if path.name in (WEIGHTS_FILENAME, CONFIG_FILENAME):
        return path.parent
    if not path.is_dir():
        return path
    if (path / BEST_FILENAME).exists():  # A copy that was published into a run directory may be outdated.
        return path / BEST_FILENAME
    if not (path / CONFIG_FILENAME).exists():
        raise AVVPError(
            f"{path} holds neither {BEST_FILENAME} nor {CONFIG_FILENAME}. Give a .pth file, the work "
            "directory of one run, a directory from `avvp publish`, or hf://OWNER/NAME."
        )
    return path
