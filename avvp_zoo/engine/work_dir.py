"""Choosing and locking a work directory, so that no run overwrites another's files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path

from avvp_zoo.checkpoints.locations import WEIGHTS_FILENAME
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.engine.runner.process import run_on_main_process
from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.locking import DirectoryLockedError, lock_directory
from avvp_zoo.utils.paths import iter_numbered_names
from avvp_zoo.utils.writing import remove_partial_files


def _iter_default_dirs(config_name: str) -> Iterator[RunDirectory]:
    return (RunDirectory(Path("work_dirs", name)) for name in iter_numbered_names(config_name))


def choose_test_dir(config_name: str, work_dir: str | None, checkpoint_path: Path) -> RunDirectory:
    """Return the directory for the logs of a checkpoint's test. The default is never another run's."""
    run_dir = RunDirectory(Path(work_dir or Path("work_dirs", config_name)))
    if not work_dir and run_dir.has_run() and checkpoint_path.parent.resolve() != run_dir.folder.resolve():
        return RunDirectory(Path("work_dirs", f"{config_name}_test"))
    return run_dir


def _is_unused(run_dir: RunDirectory) -> bool:
    """Return whether it holds no run, and no published model that a new `best.pth` would shadow."""
    return not run_dir.has_run() and not (run_dir.folder / WEIGHTS_FILENAME).exists()


def _try_lock(stack: ExitStack, run_dir: RunDirectory) -> bool:
    try:
        stack.enter_context(lock_directory(run_dir.folder, blocking=False))
    except DirectoryLockedError:
        return False
    remove_partial_files(run_dir.folder)
    return True


def _choose_and_lock_dir(
    stack: ExitStack, config_name: str, work_dir: str | None, resume: bool, resume_path: Path | None
) -> RunDirectory:
    default_dirs = _iter_default_dirs(config_name)
    if work_dir is not None:
        run_dir = RunDirectory(Path(work_dir))
    elif resume_path is not None:
        run_dir = RunDirectory(resume_path.parent)
    elif resume:
        existing_dirs = takewhile(lambda candidate: candidate.folder.exists(), default_dirs)
        run_dir = [next(_iter_default_dirs(config_name)), *filter(RunDirectory.has_run, existing_dirs)][-1]
    else:
        return next(
            candidate for candidate in default_dirs if _is_unused(candidate) and _try_lock(stack, candidate)
        )
    if not _try_lock(stack, run_dir):
        raise AVVPError(f"Another run is using {run_dir.folder}. Wait for it, or choose another --work-dir.")
    resumes_in_place = resume and (
        resume_path is None or resume_path.parent.resolve() == run_dir.folder.resolve()
    )
    if run_dir.has_run() and not resumes_in_place:
        raise AVVPError(
            f"{run_dir.folder} already holds a run. Choose another --work-dir. To continue that run with the "
            "same settings and data, add --resume with no path."
        )
    if not run_dir.has_run() and not _is_unused(run_dir):
        raise AVVPError(f"{run_dir.folder} holds a published model. Choose another --work-dir.")
    checkpoint_names = [run_dir.get_checkpoint_path(epoch).name for epoch in run_dir.list_saved_epochs()]
    if resume_path and resumes_in_place and resume_path.name in checkpoint_names[:-1]:
        raise AVVPError(
            f"{run_dir.folder} already holds a later epoch, {checkpoint_names[-1]}, which would be "
            f"overwritten. To resume from {resume_path.name}, pass a new --work-dir."
        )
    if resume and resume_path is None and run_dir.has_run() and not checkpoint_names:
        raise AVVPError(
            f"{run_dir.folder} holds a run but no epoch_N.pth to resume from. Choose another --work-dir."
        )
    return run_dir


@contextmanager
def lock_work_dir(
    config_name: str, work_dir: str | None, resume: bool, resume_path: Path | None
) -> Iterator[RunDirectory]:
    """Yield the run's directory, locked. The default is the first unused of `work_dirs/NAME`, `NAME-2`, ...

    Args:
        resume_path: The checkpoint to resume from, if one is specified.
    """
    with ExitStack() as stack:
        yield run_on_main_process(
            lambda: _choose_and_lock_dir(stack, config_name, work_dir, resume, resume_path)
        )
