"""The output file: held by one run at a time, and made of whole records."""

import contextlib
import errno
import fcntl
import hashlib
import io
import logging
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from optimum_gen_hpu.errors import UsageError

_SYNC_SECONDS = 5
_PIECE_BYTES = 2**16
logger = logging.getLogger(__name__)


class OutputFile:
    def __init__(self, path: str, may_exist: bool) -> None:
        self.path = path
        self._real_path = os.path.realpath(path)
        folder, name = os.path.split(self._real_path)
        # The copy has the same name in each run, so that the next run can delete one that a kill has left.
        self._copy = Path(folder, f".{name[:40]}.{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}.tmp")
        self._is_new = not os.path.exists(path)
        self._synced = time.monotonic()
        try:
            self._file = io.FileIO(self._real_path, "a+")
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
        try:
            self._claim(may_exist)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> "OutputFile":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._file:
            if error_type is None:
                with self._explaining():
                    os.fsync(self._file.fileno())
            elif self._is_new and not self._size() and self._is_at_path():
                os.unlink(self._real_path)

    def rows(self) -> Iterator[bytes]:
        """Yield the file's lines. A long line that cannot be a record comes in pieces, to bound memory."""
        with open(os.dup(self._file.fileno()), "rb") as file:
            file.seek(0)
            while row := file.readline(_PIECE_BYTES):
                if row.startswith(b"{") and not row.endswith(b"\n"):
                    row += file.readline()
                yield row

    def truncate(self, size: int) -> None:
        with self._explaining():
            self._file.truncate(size)

    def replace(self, rows: Iterable[bytes]) -> None:
        """Swap in a finished copy, so that a kill leaves the old file or the new one."""
        with self._explaining(), contextlib.ExitStack() as undo:
            with open(self._copy, "xb") as copy:
                undo.callback(self._copy.unlink, missing_ok=True)
                shutil.copymode(self._real_path, self._copy)
                copy.writelines(rows)
            file = undo.enter_context(io.FileIO(self._copy, "a+"))
            self._lock(file)
            os.fsync(file.fileno())
            os.replace(self._copy, self._real_path)
            undo.pop_all()
        self._file.close()
        self._file = file

    def append(self, row: bytes) -> None:
        size = self._size()
        with self._explaining():
            try:
                while row:
                    row = row[self._file.write(row) :]
            except BaseException:
                self._file.truncate(size)
                raise
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    def _claim(self, may_exist: bool) -> None:
        # If another run has just replaced the file, our lock is on the old one, and theirs on the new.
        if not self._lock(self._file) or not self._is_at_path():
            raise UsageError(f"another run is writing {self.path}")
        if self._size() and not may_exist:
            raise UsageError(
                f"{self.path} exists: pass --resume to complete it, or --overwrite to replace it"
            )
        if os.path.lexists(self._copy):
            with self._explaining():
                self._copy.unlink()

    def _lock(self, file: io.FileIO) -> bool:
        """The kernel releases this lock when the process ends, so a kill leaves no stale one."""
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            logger.warning("%s cannot be locked on this file system. Start no second run on it.", self.path)
        return True

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _is_at_path(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), os.stat(self._real_path))
        except FileNotFoundError:
            return False

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"cannot write {self.path}: {error.strerror}. Its records are intact; --resume runs the rest"
            ) from error
