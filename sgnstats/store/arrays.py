"""Users' .npy and .npz files. Nothing is unpickled."""

import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError

import numpy as np

MAX_BYTES = 16e9  # unpacked


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays by name. That of a .npy file is named after the file."""
    with path.open("rb") as file:
        magic = file.read(6)
        if not magic.startswith((b"\x93NUMPY", b"PK")):
            raise ValueError(f"{path} is not a .npy or .npz file. Pickles are never opened.")
        try:
            file.seek(0)
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return {path.stem: content}
            if sum(member.file_size for member in content.zip.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES / 1e9:.0f} GB")
            arrays = dict(content)
        except (
            ValueError,
            EOFError,
            OSError,
            MemoryError,
            RuntimeError,
            SyntaxError,
            TokenError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            cause = (
                "it holds Python objects, which are never unpickled"
                if "pickle" in str(error)
                else error
            )
            raise ValueError(f"{path} cannot be read: {cause}.") from None
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError(f"{path} is a zip archive, but not one of arrays.")
    return arrays
