"""Who may read an entry, which holds a model's weights, and who may have written its code."""

from __future__ import annotations

import os
import stat
from pathlib import Path

_OTHERS_READ = stat.S_IRGRP | stat.S_IROTH
_OTHERS_ENTER = stat.S_IXGRP | stat.S_IXOTH
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH

PRIVATE_FILE, PUBLIC_FILE, FOLDER = 0o600, 0o644, 0o755


def is_public(path: Path) -> bool:
    """Whether every user can read the file, which the folders above it decide too."""
    try:
        real = path.resolve(strict=True)
        needs = {real: _OTHERS_READ} | dict.fromkeys(real.parents, _OTHERS_ENTER)
        return all(each.stat().st_mode & bits == bits for each, bits in needs.items())
    except (OSError, ValueError, RuntimeError):
        return False  # Importing it says what is wrong.


def is_own(status: os.stat_result) -> bool:
    return os.name == "posix" and status.st_uid == os.geteuid()


def require_trusted(path: Path | str, status: os.stat_result) -> None:
    """Only this user and root can have written it. Without POSIX, these bits tell nothing."""
    if os.name != "posix":
        return
    if stat.S_ISLNK(status.st_mode):
        raise PermissionError(f"{path} is a link, which another user may have made")
    if status.st_uid not in (0, os.geteuid()):
        raise PermissionError(f"{path} belongs to another user")
    if status.st_mode & _OTHERS_WRITE:
        raise PermissionError(f"other users may write to {path}")


def make_folder(path: Path) -> None:
    """One that only its owner can write to, whatever the umask."""
    path.mkdir(FOLDER, parents=True, exist_ok=True)
    status = path.lstat()
    if is_own(status) and stat.S_ISDIR(status.st_mode) and status.st_mode & _OTHERS_WRITE:
        path.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS_WRITE)
    require_trusted(path, path.lstat())
