import json
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

from ragen_jax.errors import InputError
from ragen_jax.mesh import make_mesh
from ragen_jax.models.architecture import Architecture
from ragen_jax.models.decoder import Decoder
from ragen_jax.models.huggingface import load_params
from ragen_jax.models.huggingface.families.base import TENSOR_NAMES
from ragen_jax.sharding import weight_shardings

DECODER = Decoder(
    Architecture(40, 16, 2, 4, 2, 6, 20, tied_head=False, qkv_bias=True, qk_norm=True)
)
UP = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def params():
    """Values that every storage type holds exactly."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(DECODER.initial_params, jax.random.key(0))
    return jax.tree.map(lambda x: (rng.integers(-99, 99, x.shape) / 64).astype(np.float32), shapes)


def as_stored(params, dtype=np.float32):
    tensors = {}
    for path, weight in flatten_dict(params, sep="/").items():
        for layer, tensor in enumerate(weight if path.startswith("layers") else [weight]):
            tensor = tensor.T if path.endswith("kernel") else tensor
            tensors[TENSOR_NAMES[path].format(layer)] = np.ascontiguousarray(tensor, dtype)
    return tensors


def save_in_shards(folder, tensors):
    files = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_every_storage_type_loads_as_float32(tmp_path, params, dtype):
    save_file(as_stored(params, dtype), tmp_path / "model.safetensors")
    loaded = load_params(tmp_path, DECODER, make_mesh(1))
    chex.assert_trees_all_equal(jax.device_get(loaded), params, strict=True)


def test_sharded_files_load_onto_split_weights(tmp_path, params):
    save_in_shards(tmp_path, as_stored(params, jnp.bfloat16))
    mesh = make_mesh(1, 2, 2)
    loaded = load_params(tmp_path, DECODER, mesh)
    chex.assert_trees_all_equal(jax.device_get(loaded), params)
    assert jax.tree.map(lambda x: x.sharding, loaded) == weight_shardings(mesh, params)
    for path, weight in flatten_dict(loaded, sep="/").items():
        pieces = {"scale": 1, "bias": 2}.get(path.split("/")[-1], 4)
        assert [s.data.size for s in weight.addressable_shards] == [weight.size // pieces] * 4


@pytest.fixture
def assert_refused(tmp_path, monkeypatch):
    def check(named):
        read = mock.Mock()
        monkeypatch.setattr(jax, "make_array_from_callback", read)
        with pytest.raises(InputError, match=f"^model.path.*{named}"):
            load_params(tmp_path, DECODER, make_mesh(1))
        read.assert_not_called()

    return check


@pytest.mark.parametrize(
    ("tensor", "named"),
    [
        (None, f"lacks the tensor {UP}"),
        (np.zeros((16, 20), np.float32), rf"{UP} of shape \(16, 20\), where \(20, 16\)"),
        (np.zeros((20, 16), np.int8), f"{UP} as I8"),
    ],
)
def test_a_bad_tensor_is_refused_before_any_is_read(
    tmp_path, params, assert_refused, tensor, named
):
    tensors = as_stored(params) | {UP: tensor}
    save_in_shards(tmp_path, {name: x for name, x in tensors.items() if x is not None})
    assert_refused(named)


@pytest.mark.parametrize(
    ("name", "damage", "named"),
    [
        ("model-1.safetensors", None, "is listed in the index but missing"),
        ("model-1.safetensors", lambda data: data[:-1], "is truncated"),
        ("model-1.safetensors", lambda data: b"", "is truncated"),
        (INDEX, None, ""),
        (INDEX, lambda data: data[:-1], "not JSON"),
        (INDEX, lambda data: b"{}", "has no weight_map"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, params, assert_refused, name, damage, named):
    save_in_shards(tmp_path, as_stored(params))
    file = tmp_path / name
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    assert_refused(f"{name}.*{named}")


def test_pytorch_weights_are_refused_with_the_way_to_convert_them(tmp_path, assert_refused):
    (tmp_path / "pytorch_model.bin").touch()
    assert_refused(r"only PyTorch \.bin.*save_pretrained")
