"""Writing a checkpoint as a directory that others can load, and uploading it to the Hugging Face Hub."""

from collections.abc import Collection, Mapping
from pathlib import Path

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.locations import CARD_FILENAME, CONFIG_FILENAME, WEIGHTS_FILENAME, parse_hub_address
from avvp_zoo.checkpoints.published import serialize_published_files
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.errors import AVVPError, format_truncated_list, summarize_error
from avvp_zoo.sharing.model_card import LOCATION_PLACEHOLDER, render_model_card
from avvp_zoo.sharing.public_checkpoint import find_public_results, make_public_checkpoint
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.locking import lock_directory
from avvp_zoo.utils.paths import PathLike
from avvp_zoo.utils.writing import atomic_write, remove_partial_files


def _check_output_dir(output_dir: Path, checkpoint: Checkpoint) -> None:
    """Raise if `output_dir` is a run directory, and therefore resolves to weights other than `checkpoint`."""
    run = RunDirectory(output_dir)
    if run.has_run() and run.best.resolve() != checkpoint.path.resolve():
        raise AVVPError(
            f"{output_dir} holds a training run, so as a checkpoint it means {run.best} and not "
            f"{checkpoint.path}. Choose another --out."
        )


def _write_files(output_dir: Path, files: Mapping[str, bytes]) -> None:
    """Write the files that `output_dir` lacks. It may already hold the same model, with an edited card."""
    existing = [name for name in files if (output_dir / name).exists()]
    has_weights = WEIGHTS_FILENAME in existing
    different = [name for name in existing if (output_dir / name).read_bytes() != files[name]]
    if conflicts := [name for name in different if not (name == CARD_FILENAME and has_weights)]:
        raise AVVPError(
            f"{output_dir} already holds another {format_truncated_list(conflicts)}, which would be "
            "overwritten. Choose another --out."
        )
    # The weights come first, so that no other model completes an interrupted directory. The config marks a
    # directory as a model, so it comes last.
    for name in sorted(files, key=lambda name: (name != WEIGHTS_FILENAME, name == CONFIG_FILENAME)):
        path = output_dir / name
        remove_partial_files(path.parent, path.name)
        if name not in existing:
            with atomic_write(path) as file:
                file.write(files[name])


def _upload_files(model_dir: Path, names: Collection[str], repository: str, private: bool) -> None:
    from huggingface_hub import CommitOperationAdd, HfApi

    hub = HfApi()
    card = (model_dir / CARD_FILENAME).read_bytes()
    card = card.replace(LOCATION_PLACEHOLDER.encode(), f"hf://{repository}".encode())
    additions = [
        CommitOperationAdd(name, card if name == CARD_FILENAME else model_dir / name) for name in names
    ]
    try:
        hub.create_repo(repository, private=private or None, exist_ok=True)
        if private and not hub.model_info(repository).private:
            raise ValueError("that repository exists and is public, which --private does not change")
        hub.create_commit(repository, additions, commit_message="Publish with avvp_zoo")
    except Exception as error:  # The client raises many exception types.
        cause = summarize_error(error)
        raise AVVPError(
            f"Cannot upload to {repository}: {cause}\nThe local copy in {model_dir} is complete. Run `hf "
            "auth login` with a token that has write access to that repository, and repeat the command."
        ) from error


def publish(
    checkpoint: PathLike,
    out: PathLike,
    repo: str | None = None,
    private: bool = False,
    allow_code_changes: bool = False,
) -> Path:
    """Write a trained model as a directory that others can load, and optionally upload it.

    This is `avvp publish` in Python. The directory gets `model.safetensors`, `config.json`, a model card,
    `README.md`, and under `source/` the source of any user-defined modules.

    Args:
        checkpoint: A run's work directory, or any other form that `load_model` takes.
        out: The directory to write. It must not hold another model.
        repo: A repository `OWNER/NAME` on the Hugging Face Hub to upload to. Without it, nothing is uploaded.
        private: Create that repository as private, if it does not exist yet.
        allow_code_changes: Publish the imported code although it was edited after training. The model then
            records the change, and has no scores.

    Returns:
        The path of the directory, which `load_model` and every command accept as a checkpoint.
    """
    address = parse_hub_address(f"hf://{repo.removeprefix('hf://')}") if repo is not None else None
    if repo is not None and (address is None or address.revision):
        raise AVVPError(
            f"{repo!r} is not the name of a repository on the Hugging Face Hub. Write it as OWNER/NAME."
        )
    loaded = Checkpoint.load(checkpoint, allow_code_changes)
    public = make_public_checkpoint(loaded)
    results = None if public.user_code.accepted_changes else find_public_results(loaded)
    if results is None:
        logger.warning(
            f"The model card gives no scores, because none were recorded for {loaded.path} with this code. "
            "Only the best.pth of a finished run has them."
        )
    files = serialize_published_files(public.to_dict(), plugins=public.get_plugin_names(), results=results)
    files[CARD_FILENAME] = render_model_card(public, results).encode()
    out = Path(out)
    _check_output_dir(out, loaded)
    with lock_directory(out, "publish"):  # A run in the same directory holds the default scope.
        _write_files(out, files)
    if address is not None:
        _upload_files(out, files.keys(), address.repository, private)
    return out
