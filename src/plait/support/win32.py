"""The calls to Windows that Python does not offer. Import it only there."""

from __future__ import annotations

import ctypes
import os
import sys
from ctypes import c_int, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p, c_wchar_p

assert sys.platform == "win32"

import msvcrt  # noqa: E402
import winreg  # noqa: E402

# Not `ctypes.windll`, whose prototypes all libraries share.
kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)

_THIS_PROCESS = c_void_p(-1)
_GENERIC_READ, _GENERIC_WRITE, _SHARE_ALL = 1 << 31, 1 << 30, 7
_CREATE_NEW, _OPEN_EXISTING, _FILE_ATTRIBUTE_NORMAL = 1, 3, 0x80
_MEM_COMMIT_AND_RESERVE, _MEM_RELEASE = 0x3000, 0x8000
_PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x04, 0x20
_RELATION_CACHE = 2
_XSTATE_MASK_AMX_TILE_DATA = 1 << 18

kernel32.CreateFileW.argtypes = c_wchar_p, *(c_uint32, c_uint32, c_void_p) * 2
kernel32.CreateFileW.restype = ctypes.c_ssize_t
kernel32.VirtualAlloc.argtypes = c_void_p, c_size_t, c_uint32, c_uint32
kernel32.VirtualAlloc.restype = c_void_p
kernel32.VirtualProtect.argtypes = c_void_p, c_size_t, c_uint32, c_void_p
kernel32.VirtualFree.argtypes = c_void_p, c_size_t, c_uint32
kernel32.VirtualUnlock.argtypes = c_void_p, c_size_t
kernel32.FlushInstructionCache.argtypes = c_void_p, c_void_p, c_size_t


def _last_error(path: str | None = None) -> OSError:
    code = ctypes.get_last_error()
    return OSError(0, ctypes.FormatError(code), path, code)


def open_shared(path: str, flags: int) -> int:
    """As `os.open`, but the file can be renamed while it is open or mapped."""
    access = _GENERIC_READ | _GENERIC_WRITE * bool(flags & (os.O_WRONLY | os.O_RDWR))
    how = _CREATE_NEW if flags & os.O_EXCL else _OPEN_EXISTING
    handle = kernel32.CreateFileW(path, access, _SHARE_ALL, None, how, _FILE_ATTRIBUTE_NORMAL, None)
    if handle == -1:
        raise _last_error(path)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def map_code(image: bytes) -> int:
    """The address of an executable copy, for `unmap_code`. It is never writable meanwhile."""
    address: int = kernel32.VirtualAlloc(None, len(image), _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)
    if not address:
        raise MemoryError(f"cannot allocate {len(image)} bytes")
    ctypes.memmove(address, image, len(image))
    before = ctypes.byref(c_uint32())
    if not kernel32.VirtualProtect(address, len(image), _PAGE_EXECUTE_READ, before):
        error = _last_error()
        unmap_code(address)
        raise error
    kernel32.FlushInstructionCache(_THIS_PROCESS, address, len(image))
    return address


def unmap_code(address: int) -> None:
    kernel32.VirtualFree(address, 0, _MEM_RELEASE)


def trim_pages(address: int, size: int) -> None:
    """Unlocking pages that are not locked takes them out of the working set."""
    kernel32.VirtualUnlock(address, size)


def enable_amx() -> bool:
    """Only Windows 11 and Server 2022 have the call."""
    enable = getattr(kernel32, "EnableProcessOptionalXStateFeatures", None)
    return bool(enable and enable(c_uint64(_XSTATE_MASK_AMX_TILE_DATA)))


def affinity() -> int | None:
    """The number of processors that this process is confined to, if it is."""
    ours, all_ = c_size_t(), c_size_t()
    kernel32.GetProcessAffinityMask(_THIS_PROCESS, ctypes.byref(ours), ctypes.byref(all_))
    # The masks cover only one group of 64, so a full one says nothing of the whole machine.
    return ours.value.bit_count() if ours.value != all_.value else None


def cpu_name() -> str:
    """Raises `OSError`."""
    path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
        return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()


class _ProcessorInformation(ctypes.Structure):
    """SYSTEM_LOGICAL_PROCESSOR_INFORMATION, as it describes a cache."""

    _fields_ = (
        ("processors", c_size_t),
        ("relationship", c_int),
        ("_padding", c_int),
        ("level", c_uint8),
        ("size", c_uint32),
        ("_rest", c_uint64),
    )


def cache_bytes(level: int) -> int | None:
    """Of the first processor's cache of level 2 or 3."""
    size = c_uint32()
    kernel32.GetLogicalProcessorInformation(None, ctypes.byref(size))
    records = (_ProcessorInformation * (size.value // ctypes.sizeof(_ProcessorInformation)))()
    kernel32.GetLogicalProcessorInformation(records, ctypes.byref(size))
    caches = (x for x in records if x.relationship == _RELATION_CACHE and x.processors & 1)
    return next((x.size for x in caches if x.level == level), None)
