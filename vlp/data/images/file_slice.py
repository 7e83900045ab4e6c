"""A reference to an image's bytes on disk, which is cheap to send to a worker."""

from typing import NamedTuple

from vlp.data.limits import MAX_FILE_BYTES, UNREADABLE_FILE, BadSample, file_too_large


class FileSlice(NamedTuple):
    """Where an image's bytes lie: a whole file, or a member of a tar."""

    path: str
    start: int
    size: int

    def read(self) -> bytes:
        """Return the bytes. Raises `BadSample` if they are too many or cannot be read."""
        if self.size > MAX_FILE_BYTES:
            raise file_too_large()
        try:
            with open(self.path, "rb") as file:
                file.seek(self.start)
                return file.read(self.size)
        except OSError as error:
            raise BadSample(UNREADABLE_FILE, error.strerror or "") from error
