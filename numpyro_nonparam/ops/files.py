# SPDX-License-Identifier: Apache-2.0
"""Trees of arrays on disk: one ``.npz`` file, without pickle, written whole or not at all."""

import json
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

PathLike = str | os.PathLike[str]


def write_arrays(path: PathLike, tree: Any, meta: dict[str, Any]) -> None:
    """
    :param tree: nested dicts, lists and tuples of arrays, numbers, strings and ``None``. A named
        tuple comes back as a plain one.
    :param meta: anything that JSON can hold.
    """
    arrays: dict[str, Any] = {}

    def outline(node: Any) -> Any:
        if node is None or type(node) in (bool, int, float, str):
            return node
        if isinstance(node, dict):
            return {"dict": [[outline(key), outline(value)] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            return {"list" if isinstance(node, list) else "tuple": list(map(outline, node))}
        if (array := np.asarray(node)).dtype.hasobject:
            raise TypeError(f"Only numbers and text can be saved; got {type(node).__name__}.")
        arrays[key := str(len(arrays))] = array
        return {"array": key}

    header = json.dumps({"meta": meta, "tree": outline(tree)})
    path = Path(path).resolve()
    path.parent.stat()  # an error should name the missing folder, not the draft
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("xb") as file:
            np.savez(file, header=np.frombuffer(header.encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_arrays(path: PathLike) -> tuple[Any, dict[str, Any]]:
    """The tree and the ``meta`` that :func:`write_arrays` wrote."""

    def restore(node: Any) -> Any:
        match node:
            case {"dict": items}:
                return {restore(key): restore(value) for key, value in items}
            case {"list": items}:
                return list(map(restore, items))
            case {"tuple": items}:
                return tuple(map(restore, items))
            case {"array": key}:
                return arrays[key]
        return node

    with open(path, "rb") as file:
        try:
            arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
            header = json.loads(arrays["header"].tobytes())
            return restore(header["tree"]), header["meta"]
        except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, OSError, EOFError) as error:
            raise ValueError(
                f"{os.fspath(path)!r} is cut short, damaged, or not a file of this package."
            ) from error
