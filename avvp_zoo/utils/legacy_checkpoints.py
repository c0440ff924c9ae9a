"""Reading the format that `torch.save` wrote before PyTorch 1.6, without running code.

Recent releases of torch load it only with `weights_only=False`, which executes the file's pickle. The
published weights of HAN, VGGish and R(2+1)D date from that time.

The format is five pickles (magic number, version, system information, the object and its storage keys),
followed by each storage as an element count and raw little-endian data.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

_MAGIC_BYTES = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _TensorView(NamedTuple):
    storage_key: str
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds only plain data, with a `_TensorView` in place of each tensor."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.storage_dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it receives, so callables are disposable lambdas.
        match module, name:
            case "collections", "OrderedDict":
                return lambda *items: OrderedDict(*items)
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda key, offset, shape, stride, *_: _TensorView(key, offset, shape, stride)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGE_DTYPES:
                return name
        raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed")

    def persistent_load(self, persistent_id: Any) -> str:
        match persistent_id:
            case "storage", storage_type, key, _, _, None:
                self.storage_dtypes[key] = _STORAGE_DTYPES[storage_type]
                return key
        raise pickle.UnpicklingError("only tensor storages are allowed as persistent IDs")


def _materialize_tensors(value: Any, storages: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, _TensorView):  # `as_strided` rejects a view that exceeds its storage.
        return storages[value.storage_key].as_strided(value.shape, value.stride, value.offset)
    if isinstance(value, dict):
        return {key: _materialize_tensors(item, storages) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_materialize_tensors(item, storages) for item in value)
    return value


def is_legacy_checkpoint(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC_BYTES)) == _MAGIC_BYTES


def load_legacy_checkpoint(path: Path) -> Any:
    """Return the stored object, with its tensors on the CPU.

    Raises:
        pickle.UnpicklingError: The file holds anything but tensors and plain data.
        EOFError: The file is truncated.
    """
    file_size = path.stat().st_size
    with path.open("rb") as file:
        for _ in range(3):
            _RestrictedUnpickler(file).load()
        unpickler = _RestrictedUnpickler(file)
        stored_object = unpickler.load()
        storages = {}
        for key in _RestrictedUnpickler(file).load():
            dtype = unpickler.storage_dtypes[key]
            byte_count = int.from_bytes(file.read(8), "little") * dtype.itemsize
            if byte_count > file_size - file.tell():
                raise EOFError(f"the storage {key} extends past the end of the file")
            storages[key] = torch.empty(byte_count // dtype.itemsize, dtype=dtype)
            file.readinto(storages[key].view(torch.uint8).numpy().data)
    return _materialize_tensors(stored_object, storages)
