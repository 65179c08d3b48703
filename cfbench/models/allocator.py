"""Keeping the C allocator from handing every large tensor back to the kernel."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameter numbers


def reuse_freed_memory() -> None:
    """By default glibc unmaps a freed tensor, and the next one of its size is faulted in again page by page.

    This changes the whole process, so only the command line calls it, before torch is imported.
    """
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_TRIM_THRESHOLD, 256 * 2**20)
