"""What one sample may hold. Each limit is far above real use, and is checked before the work."""

MAX_PIXELS = 256_000_000
MAX_FILE_BYTES = 512 * 2**20
MAX_CAPTION_CHARACTERS = 100_000
MAX_JSON_DEPTH = 64

UNREADABLE_FILE = "unreadable file"


class BadSample(Exception):
    """One sample cannot be used. `reason` is a short phrase that such samples are counted under."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


def check_depth(value: object, room: int = MAX_JSON_DEPTH) -> None:
    if isinstance(value, dict | list):
        if room == 0:
            raise BadSample("JSON too deep", f"the limit is {MAX_JSON_DEPTH} levels")
        for item in value.values() if isinstance(value, dict) else value:
            check_depth(item, room - 1)
