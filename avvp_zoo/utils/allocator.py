"""Tuning the host's memory allocator. It cannot be undone, so only our own processes do it by default."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# A training step of one shape uses up to about 110 of oneDNN's kernels. The default of 1,024 is reached
# only by videos of many lengths, whose kernels take gigabytes and are seldom used again.
_KERNEL_CACHE_CAPACITY = "192"


def keep_freed_memory() -> None:
    """Speed up training on a CPU, by making the process reuse freed memory instead of returning it.

    By default glibc hands the memory of large freed tensors back to the system, and the next training step
    has to request it again. This turns that off for the rest of the process; with another C library it
    stays as it is. It also limits oneDNN's cache of kernels, which can take gigabytes on videos of many
    lengths. That limit holds only if no model has run yet.

    The `avvp` command calls this itself. In your own script, call it once at the start.
    """
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, _KERNEL_CACHE_CAPACITY)
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
