"""Settings of the memory allocator and the garbage collector that make a command faster.

They affect the whole process, so only cfbench's own commands use them, and the Python API does not.
"""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # the numbers of these mallopt parameters in glibc's malloc.h


def reuse_freed_memory() -> None:
    """Tell glibc to keep freed memory for reuse, which speeds up models on a CPU. Call this before importing torch.

    By default glibc unmaps a freed tensor, and the next tensor of that size is faulted in again page by page.
    """
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # makes torch ask for huge pages
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


@contextmanager
def importing_torch() -> Iterator[None]:
    """Wrap the first import of torch, so that the garbage collector skips the libraries' objects.

    They stay in use until the end. The collector would search them again and again: during the import, whenever a model
    is released, and at exit.
    """
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
