"""The few calls into the C library that Python makes."""

from __future__ import annotations

import ctypes
import errno
import mmap
from ctypes import POINTER, c_int, c_size_t, c_void_p
from typing import Any

_MS_ASYNC = 1

# None of these calls blocks, and keeping the GIL saves waiting to get it back.
_library = ctypes.PyDLL(None, use_errno=True)


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    function = _library[name]
    function.restype, function.argtypes = result, arguments
    return function


posix_memalign = _bind("posix_memalign", c_int, POINTER(c_void_p), c_size_t, c_size_t)
free = _bind("free", None, c_void_p)
madvise = _bind("madvise", c_int, c_void_p, c_size_t, c_int)
msync = _bind("msync", c_int, c_void_p, c_size_t, c_int)
calloc = _bind("calloc", c_void_p, c_size_t, c_size_t)
pthread_mutex_init = _bind("pthread_mutex_init", c_int, c_void_p, c_void_p)
pthread_cond_init = _bind("pthread_cond_init", c_int, c_void_p, c_void_p)
pthread_create = _bind("pthread_create", c_int, POINTER(c_void_p), c_void_p, c_void_p, c_void_p)


def is_mapped(address: int, nbytes: int) -> bool:
    """Say whether every byte of a range belongs to this process."""
    if not 0 < address < address + nbytes < 1 << 63:
        return False
    # An asynchronous msync only looks the range up, however long it is.
    slack = address % mmap.PAGESIZE
    failed = msync(address - slack, nbytes + slack, _MS_ASYNC)
    return not failed or ctypes.get_errno() != errno.ENOMEM
