"""A dataset with a file for each field of each sample."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from samedevice.data.files.allowance import Allow, Allowance
from samedevice.data.files.listing import list_files
from samedevice.data.files.load import load
from samedevice.data.pairing import pair_up

PathName = str | os.PathLike[str]


class FileDataset(Dataset[dict[str, Any]]):
    """Samples such as `{"image": ..., "mask": ...}`, each field read by `load` from its own file.

        FileDataset(image="images/*.npy", mask="masks/*.npy", transforms={"image": normalise})

    Files come in natural order, 2 before 10, and are paired by their names.

    Args:
        transforms: For some fields, a function that takes what was read and returns the field.
        allow: As for `load`.
        **fields: A folder or a glob pattern for each field. A list of paths is taken as it stands.

    Raises:
        ValueError: The counts of files differ, or the numbers or names do not pair up.
    """

    def __init__(
        self,
        *,
        transforms: Mapping[str, Callable[[Any], Any]] | None = None,
        allow: Allow = (),
        **fields: PathName | Iterable[PathName],
    ) -> None:
        if not fields:
            raise TypeError('FileDataset needs a field, as in FileDataset(image="images/*.npy")')
        self._allow = [allow] if isinstance(allow, str) or callable(allow) else [*allow]
        Allowance(self._allow)  # refuses a wrong entry here, and not in a worker
        listed = {field: _paths(field, source) for field, source in fields.items()}
        self._transforms = _checked({} if transforms is None else transforms, [*fields])
        found = {
            f: paths for f, paths in listed.items() if isinstance(fields[f], str | os.PathLike)
        }
        self._paths = listed | (pair_up(found) if found else {})
        if len(set(map(len, listed.values()))) > 1:
            counts = ", ".join(f"{field!r} has {len(paths):,}" for field, paths in listed.items())
            raise ValueError(f"the files do not pair up: {counts}")

    def __len__(self) -> int:
        return len(next(iter(self._paths.values())))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {field: self._read(field, path) for field, path in self.files(index).items()}

    def files(self, index: int) -> dict[str, str]:
        """The path of each field of a sample."""
        index = operator.index(index)
        try:
            return {field: paths[index] for field, paths in self._paths.items()}
        except IndexError:
            raise IndexError(f"there is no sample {index} among {len(self):,}") from None

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,} samples of {', '.join(self._paths)}>"

    def _read(self, field: str, path: str) -> Any:
        content = load(path, allow=self._allow)
        if field not in self._transforms:
            return content
        try:
            return self._transforms[field](content)
        except Exception as error:
            error.add_note(f"in the transform of field {field!r}, on {path}")
            raise


def _paths(field: str, source: Any) -> list[str]:
    """Absolute, so that they outlast a change of the working directory."""
    if isinstance(source, str | os.PathLike):
        paths = list_files(source)
    elif isinstance(source, list | tuple) or _is_array(source):
        paths = [*source]
    else:
        paths = [source]
    if strangers := [path for path in paths if not isinstance(path, str | os.PathLike)]:
        hint = "; functions go in `transforms={field: function}`" * field.startswith("transform")
        raise TypeError(
            f"field {field!r} takes a folder, a pattern or a list of paths, "
            f"not {type(strangers[0]).__name__}{hint}"
        )
    here = str(Path.cwd())
    return [os.path.join(here, os.path.expanduser(path)) for path in paths]  # noqa: PTH111, PTH118


def _is_array(source: Any) -> bool:
    """Such as a table's column. A set or the result of `Path.glob` has no order to pair by."""
    return hasattr(source, "__array__") and isinstance(source, Iterable)


def _checked(transforms: Any, fields: list[str]) -> dict[str, Callable[[Any], Any]]:
    if not isinstance(transforms, Mapping) or not all(map(callable, transforms.values())):
        raise TypeError(f"`transforms` takes a function per field, as in {{{fields[0]!r}: f}}")
    if unknown := [field for field in transforms if field not in fields]:
        known = ", ".join(map(repr, fields))
        raise ValueError(f"`transforms` names {unknown[0]!r}, but the fields are {known}")
    return dict(transforms)
