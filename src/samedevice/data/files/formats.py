"""Tells a file's format from its first bytes."""

import re
from enum import Enum

from samedevice.data.files import npy
from samedevice.data.files.errors import LoadError


class Format(Enum):
    NPY = ".npy"
    ZIP = "zip"
    LEGACY = "torch.save"
    PICKLE = "pickle"
    UNMARKED = "unmarked"  # a pickle of protocol 0 or 1, which has no signature, or anything else
    SAFETENSORS = "safetensors"
    GZIP = "gzip"
    BZIP2 = "bz2"
    XZ = "xz"


_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_SIGNATURES = {
    Format.NPY: re.escape(npy.MAGIC),
    # Its first bytes are a length, so they may look like any other signature.
    Format.SAFETENSORS: rb'.{4}\0{4}\{\s*["}]',
    Format.ZIP: rb"PK\x03\x04|PK\x05\x06",
    Format.LEGACY: rb"\x80[\x02-\x05](\x95.{8})?\x8a\n%s|L%dL"
    % (re.escape(_LEGACY_MAGIC.to_bytes(10, "little")), _LEGACY_MAGIC),
    Format.PICKLE: rb"\x80[\x02-\x05]",
    Format.GZIP: rb"\x1f\x8b",
    Format.BZIP2: rb"BZh[1-9]",
    Format.XZ: rb"\xfd7zXZ\0|\]\0\0",
}
_READABLE = "`load` reads torch.save files, pickles, .npy, .npz and safetensors"
_FOREIGN = {
    rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)": (
        "a Git LFS pointer, not the data itself; run `git lfs pull`"
    ),
    rb"(\.\./)*(\.git)?/annex/objects/": "a git-annex pointer; run `git annex get`",
    rb"(\xef\xbb\xbf)?\s*<(?i:!doctype html|html|\?xml)": (
        "a web page or XML, as a failed download leaves behind"
    ),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*": f"a picture; {_READABLE}",
    rb"\x89HDF|MATLAB \d": f"an HDF5 or MATLAB file; {_READABLE}",
    rb".{344}n[+i]1\0|.{4}n[+i]2\0|.{128}DICM": f"a NIfTI or DICOM scan; {_READABLE}",
    rb"PAR1|ARROW1": f"a Parquet or Arrow table; {_READABLE}",
    rb".{257}ustar": "a tar archive; unpack it first",
    rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc\xaf|Rar!|\x78[\x01\x5e\x9c\xda]": (
        "compressed, but not with gzip, bz2 or xz; unpack it first"
    ),
    rb"\0\x05\x16\x07": "what macOS keeps about another file",
    rb"\0+\Z": "only zeros at its start, as after a copy or a write that did not finish",
}
_KNOWN = [(re.compile(pattern, re.DOTALL).match, found) for found, pattern in _SIGNATURES.items()]


def format_of(prefix: bytes) -> Format:
    for matches, found in _KNOWN:
        if matches(prefix):
            return found
    if not prefix:
        raise LoadError("it is empty")
    if any(start.startswith(prefix) for start in (npy.MAGIC, b"PK\x03", b"\x80", b"\x1f", b"BZh")):
        raise LoadError(f"it is truncated: it holds only {prefix!r}")
    return Format.UNMARKED


def foreign(prefix: bytes) -> LoadError:
    for pattern, description in _FOREIGN.items():
        if re.match(pattern, prefix, re.DOTALL):
            return LoadError(f"it is {description}")
    return LoadError(f"it starts with {prefix[:24]!r}, so it is foreign or damaged; {_READABLE}")
