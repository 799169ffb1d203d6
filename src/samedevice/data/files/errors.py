"""Why a file could not be read."""


class LoadError(ValueError):
    """A file is damaged, of a foreign format, or names a class that nobody allowed.

    `reason` says what is wrong and `path` with which file. Where a DataLoader raises a worker's
    error again it keeps only the text, and `path` is then None.
    """

    def __init__(self, reason: str, path: str | None = None) -> None:
        super().__init__(reason, path)
        self.reason = reason
        self.path = path

    def __str__(self) -> str:
        return self.reason if self.path is None else f"cannot load {self.path}: {self.reason}"


def truncated(what: str, needs: int, has: int) -> LoadError:
    return LoadError(f"it is truncated: {what} needs {needs:,} bytes, and {has:,} are there")
