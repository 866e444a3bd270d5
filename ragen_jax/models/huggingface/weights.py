"""Weights in safetensors files. They are read straight onto the devices that hold each shard."""

import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ragen_jax.models.architecture import Architecture
from ragen_jax.models.decoder import Decoder, Params
from ragen_jax.models.huggingface.families import FAMILIES, unwrapped_name
from ragen_jax.models.huggingface.families.base import TENSOR_NAMES
from ragen_jax.models.huggingface.files import read_json, unusable
from ragen_jax.sharding import weight_shardings

_EMBEDDING, _HEAD = TENSOR_NAMES["embedding"], TENSOR_NAMES["unembedding"]
_FLOAT_TYPES = ("BF16", "F16", "F32")
_FILE_BYTES = 4 * 10**9
_REPLACE = "Download or copy the model again."


class _Header(NamedTuple):
    file: Path
    name: str  # in the file
    shape: tuple[int, ...]
    dtype: str


class _Source(NamedTuple):
    """The stored tensors that make up one of our weights."""

    names: list[str]
    stacked: bool
    transposed: bool

    def stored_axes(self, ours: tuple) -> tuple:
        """Our shape or index, as it applies to each stored tensor."""
        axes = ours[1:] if self.stacked else ours
        return axes[::-1] if self.transposed else axes


def load_params(
    folder: Path, decoder: Decoder, mesh: Mesh, dtype: DTypeLike = np.float32
) -> Params:
    """Weights sharded over `mesh`. The host holds one of them at a time."""
    folder = Path(folder)
    headers = _read_headers(folder)
    tree = decoder.param_shapes()
    shapes = {path: leaf.shape for path, leaf in flatten_dict(tree, sep="/").items()}
    shardings = flatten_dict(weight_shardings(mesh, tree), sep="/")
    sources = {path: _source(path, decoder.architecture) for path in shapes}
    if decoder.architecture.tied_head and _EMBEDDING not in headers and _HEAD in headers:
        # Either name may have been kept.
        sources["embedding"] = _source("unembedding", decoder.architecture)
    for path, source in sources.items():
        for name in source.names:
            _check(folder, name, headers.get(name), source.stored_axes(shapes[path]))
    params = {
        path: jax.make_array_from_callback(
            shape,
            shardings[path],
            functools.partial(_read_shard, headers, sources[path], shape, dtype),
        ).block_until_ready()
        for path, shape in shapes.items()
    }
    return unflatten_dict(params, sep="/")


def read_tensors(
    folder: Path, prefix: str, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, np.ndarray]:
    """Whole and in float32, by their names after `prefix`."""
    headers, tensors = _read_headers(folder), {}
    for name, shape in shapes.items():
        _check(folder, prefix + name, headers.get(prefix + name), shape)
        source = _Source([prefix + name], stacked=False, transposed=False)
        tensors[name] = _read_shard(headers, source, shape, np.float32, None)
    return tensors


def has_own_head(folder: Path) -> bool:
    """Whether the files hold a head unlike the embedding. Then transformers does not tie them."""
    headers = _read_headers(folder)

    def read(name: str) -> np.ndarray:
        with safe_open(headers[name].file, framework="numpy") as file:
            return file.get_tensor(headers[name].name)

    both = {_EMBEDDING, _HEAD} <= headers.keys()
    return both and not np.array_equal(read(_EMBEDDING), read(_HEAD))


def save_params(folder: Path, params: Params, architecture: Architecture) -> None:
    """The host holds one file's weights at a time."""
    files: list[dict[str, jax.Array]] = [{}]
    for path, weight in flatten_dict(params, sep="/").items():
        if files[-1] and sum(x.nbytes for x in files[-1].values()) + weight.nbytes > _FILE_BYTES:
            files.append({})
        files[-1][path] = weight
    places: dict[str, str] = {}
    for number, weights in enumerate(files, 1):
        name = f"model{f'-{number:05}-of-{len(files):05}' * (len(files) > 1)}.safetensors"
        tensors = dict(x for item in weights.items() for x in _stored_tensors(*item, architecture))
        save_tensors(folder / name, tensors)
        places |= dict.fromkeys(tensors, name)
    if len(files) > 1:
        size = sum(weight.nbytes for weight in jax.tree.leaves(params))
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def save_tensors(file: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """A safetensors file that PyTorch loads."""
    # safetensors writes a view's memory as it lies, which scrambles a transposed one.
    dense = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    try:
        save_file(dense, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _stored_tensors(
    path: str, weight: jax.Array, architecture: Architecture
) -> Iterator[tuple[str, np.ndarray]]:
    source, array = _source(path, architecture), np.asarray(weight)
    for name, tensor in zip(source.names, array if source.stacked else [array], strict=True):
        yield name, tensor.T if source.transposed else tensor


def _source(path: str, architecture: Architecture) -> _Source:
    pattern, layers = FAMILIES[architecture.family].tensor_names[path], architecture.layers
    stacked = "{}" in pattern
    names = [pattern.format(layer) for layer in range(layers)] if stacked else [pattern]
    return _Source(names, stacked, transposed=path.endswith("/kernel"))


def _read_shard(
    headers: Mapping[str, _Header],
    source: _Source,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    index: tuple[slice, ...] | None,
) -> np.ndarray:
    index = index or (slice(None),) * len(shape)
    sizes = [len(range(size)[part]) for size, part in zip(shape, index, strict=True)]
    shard = np.empty(sizes, dtype)
    names, targets = (source.names[index[0]], shard) if source.stacked else (source.names, [shard])
    for name, target in zip(names, targets, strict=True):
        # Closing after each tensor unmaps its pages, which would otherwise pile up as resident.
        with safe_open(headers[name].file, framework="numpy") as file:
            stored = file.get_slice(headers[name].name)[source.stored_axes(index)]
        target[...] = stored.T if source.transposed else stored
    return shard


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        files = read_json(index).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
            raise unusable(index, f"has no weight_map from tensors to files. {_REPLACE}")
        return [folder / name for name in sorted(set(files.values()))]
    convert = "Load it in transformers and call save_pretrained, which writes safetensors."
    if any(folder.glob("pytorch_model*.bin")):
        raise unusable(folder, f"has only PyTorch .bin weights. {convert}")
    problem = f"has neither {single.name} nor {index.name}."
    raise unusable(folder, f"{problem} {_REPLACE} Is it published in another format? {convert}")


def _read_headers(folder: Path) -> dict[str, _Header]:
    """By the names that the tensors have in a decoder alone."""
    headers = {}
    for path in _weight_files(folder):
        if not path.exists():
            raise unusable(path, f"is listed in the index but missing. {_REPLACE}")
        try:
            with safe_open(path, framework="numpy") as file:
                for name in file.offset_keys():
                    if plain := unwrapped_name(name):
                        tensor = file.get_slice(name)
                        shape = tuple(tensor.get_shape())
                        headers[plain] = _Header(path, name, shape, tensor.get_dtype())
        except (SafetensorError, OSError) as error:
            raise unusable(path, f"is truncated or unreadable ({error}). {_REPLACE}") from error
    return headers


def _check(folder: Path, name: str, header: _Header | None, shape: tuple[int, ...]) -> None:
    mismatch = "Check that config.json and the weights come from the same model."
    if header is None:
        raise unusable(folder, f"lacks the tensor {name}. {mismatch}")
    if header.dtype not in _FLOAT_TYPES:
        fix = f"Choose an unquantised release, in {', '.join(_FLOAT_TYPES)}."
        raise unusable(header.file, f"stores {name} as {header.dtype}. {fix}")
    if header.shape != shape:
        problem = f"has {name} of shape {header.shape}, where {shape} is expected."
        raise unusable(header.file, f"{problem} {mismatch}")
