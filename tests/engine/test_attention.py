"""Each attention path against a plain softmax over one row's keys."""

import functools
import re
from dataclasses import replace
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from ragen_jax.engine import attention, kernels
from ragen_jax.engine.forward import forward
from ragen_jax.engine.platform import describe
from ragen_jax.engine.products import Products
from ragen_jax.errors import InputError
from ragen_jax.mesh import make_mesh
from ragen_jax.models.architecture import Architecture
from ragen_jax.models.decoder import Decoder
from ragen_jax.models.window import Window
from ragen_jax.text.span import Tokens
from tests.engine.networks import network_of

SHAPE = Architecture(
    vocab_size=8, width=16, layers=1, heads=4, kv_heads=2, head_dim=64, mlp_width=8
)


def random_inputs(tokens, prefix_lengths, dtype=np.float32):
    """Queries, keys and values of two rows a prefix; the prefixes' keys and values."""
    rng, count = np.random.default_rng(0), len(prefix_lengths)
    shapes = [(2 * count, heads, tokens) for heads in (4, 2, 2)]
    shapes += [(count, 2, max(prefix_lengths))] * 2
    return [rng.normal(0, 0.5, (*shape, 64)).astype(dtype) for shape in shapes]


def plain(lengths, queries, keys, values, prefix_keys, prefix_values, window=None):
    rows = []
    for row, own in enumerate(queries):
        length, tokens = lengths[row // 2], own.shape[1]
        k, v = (
            jnp.concatenate([first[row // 2, :, :length], rest[row]], 1).repeat(2, 0)
            for first, rest in ((prefix_keys, keys), (prefix_values, values))
        )
        seen = np.tri(tokens, length + tokens, length)
        if window:
            seen -= np.tri(tokens, length + tokens, length - window)
        scores = jnp.where(seen, own @ k.mT, -np.inf)
        rows.append(jax.nn.softmax(scores) @ v)
    return jnp.stack(rows)


def blockwise(lengths, queries, keys, values, *prefix, for_cpu=True, block=8, window=None):
    products = Products(for_cpu)
    grouped = queries.reshape(len(queries), 2, 2, -1, 64)
    own = attention.attend_causally(products, grouped, keys, values, window, block=block)
    before = attention.attend_to_prefix(products, grouped, *prefix, jnp.array(lengths), window)
    return own.merge(before).normalized().reshape(queries.shape)


def with_kernel(kernel, window=None):
    return lambda lengths, *x: kernels.attend(kernel, *x[:3], (*x[3:], jnp.array(lengths)), window)


def assert_plain(attend, tokens, lengths, dtype=np.float32, tolerance=1e-4, window=None):
    def result_and_gradients(attend, inputs):
        result, backward = jax.vjp(functools.partial(attend, lengths), *inputs)
        direction = np.random.default_rng(1).normal(size=result.shape).astype(result.dtype)
        return jax.tree.map(lambda x: x.astype(float), (result, backward(direction)))

    run, inputs = (
        jax.jit(result_and_gradients, static_argnums=0),
        random_inputs(tokens, lengths, dtype),
    )
    expected = run(functools.partial(plain, window=window), [x.astype(np.float32) for x in inputs])
    chex.assert_trees_all_close(run(attend, inputs), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("tokens", "lengths"), [(5, (3, 1)), (51, (25, 4)), (20, (31, 30))])
def test_the_blockwise_path(monkeypatch, tokens, lengths):
    monkeypatch.setattr(attention, "_PREFIX_BLOCK", 8)
    assert_plain(lambda *x: blockwise(*x), tokens, lengths)


@pytest.mark.parametrize(("tokens", "window"), [(7, 3), (51, 1), (51, 11), (51, 40)])
def test_the_blockwise_path_under_a_window(monkeypatch, tokens, window):
    monkeypatch.setattr(attention, "_PREFIX_BLOCK", 8)
    attend = functools.partial(blockwise, window=Window(window))
    assert_plain(attend, tokens, (25, 4), window=window)


# For the kernels: no window, one in every layer, and a scan's layer with and without it.
WINDOWS = [
    (None, None),
    (Window(20), 20),
    (Window(20, np.True_), 20),
    (Window(20, np.False_), None),
]


@pytest.mark.parametrize("for_cpu", [True, False])
def test_the_blockwise_path_in_bfloat16(for_cpu):
    assert_plain(
        functools.partial(blockwise, for_cpu=for_cpu), 51, (25, 4), jnp.bfloat16, tolerance=5e-2
    )


@pytest.mark.parametrize(("window", "size"), WINDOWS[::2])
def test_splash_in_interpret_mode(monkeypatch, window, size):
    interpreted = functools.partial(splash.make_splash_mha_single_device, interpret=True)
    monkeypatch.setattr(splash, "make_splash_mha_single_device", interpreted)
    with jax.set_mesh(make_mesh(2, 1, 2)):
        assert_plain(with_kernel("splash", window), 300, (40, 7), window=size)


@pytest.mark.parametrize(("window", "size"), WINDOWS)
def test_the_inputs_that_cudnn_is_given(monkeypatch, window, size):
    real = jax.nn.dot_product_attention
    in_xla = lambda *x, **named: real(*x, **named | {"implementation": "xla"})  # noqa: E731
    monkeypatch.setattr(jax.nn, "dot_product_attention", in_xla)
    assert_plain(with_kernel("cudnn", window), 130, (40, 7), window=size)


@pytest.mark.gpu
@pytest.mark.parametrize("mesh", [(1, 1, 1), (-1, 1, 1)])
@pytest.mark.parametrize(("window", "size"), WINDOWS)
def test_cudnn(mesh, window, size):
    if describe(jax.devices()[0]).kernel != "cudnn":
        pytest.skip("needs an NVIDIA GPU of compute capability 8 or later")
    with jax.set_mesh(make_mesh(*mesh)):
        attend = with_kernel("cudnn", window)
        assert_plain(attend, 300, (40, 7), jnp.bfloat16, tolerance=5e-2, window=size)


def lowered_gradient(kernel, tokens, platform, shape=SHAPE):
    network = network_of(Decoder(shape, jnp.bfloat16), "accelerator", "full", kernel)

    @jax.jit
    @jax.grad
    def gradient(params):
        def rows(count, length):
            return Tokens(jnp.zeros((count, length), int), jnp.full(count, length))

        prefix = forward(network, params, rows(2, 200))[1]
        return forward(network, params, rows(4, tokens), prefix)[0].astype(float).sum()

    shapes = Decoder(shape).param_shapes()
    with jax.set_mesh(make_mesh(2, 1, 2)):
        return jax.export.export(gradient, platforms=[platform])(shapes).mlir_module()


def test_splash_lowers_for_tpu():
    assert "tpu_custom_call" in lowered_gradient("splash", 700, "tpu")


def test_splash_lowers_for_tpu_with_a_kernel_for_each_kind_of_layer():
    full = replace(SHAPE, layers=2, head_dim=256)
    mixed = replace(full, window=128, sliding_layers=(0,))
    one, both = (
        lowered_gradient("splash", 700, "tpu", x).count("@tpu_custom_call") for x in (full, mixed)
    )
    assert both == 2 * one > 0


def test_the_largest_array_grows_with_the_length_and_not_its_square():
    def largest(tokens):
        shapes = re.findall(r"tensor<([\dx]+)x\w+>", lowered_gradient(None, tokens, "cpu"))
        return max(np.prod([int(size) for size in shape.split("x")]) for shape in set(shapes))

    assert largest(4 * 1536) <= 4 * largest(1536)


@pytest.mark.parametrize(
    ("name", "capability", "dtype", "cache_type", "kernel"),
    [
        ("gpu", "9.0", "bfloat16", "bfloat16", "cudnn"),
        ("gpu", "7.5", "float32", "float16", None),
        ("gpu", "gfx942", "bfloat16", "bfloat16", None),
        ("tpu", "", "bfloat16", "bfloat16", "splash"),
    ],
)
def test_the_device_chooses_types_kernel_and_tuning(name, capability, dtype, cache_type, kernel):
    stats = {"bytes_limit": 2**34 + 12345}
    device = SimpleNamespace(platform=name, compute_capability=capability, memory_stats=stats.copy)
    platform = describe(device)
    assert (platform.compute_type, platform.cache_type) == (dtype, cache_type)
    assert platform.memory == 2**34 and platform.tuning.unrolls_layers
    assert platform.kernel_for(jnp.dtype(dtype), 128) == kernel
    assert platform.kernel_for(jnp.dtype(dtype), 20) is None
    assert platform.kernel_for(jnp.dtype("float32"), 128) is None


@pytest.mark.parametrize("kernel", kernels.KERNELS)
def test_a_kernel_that_fails_on_this_device_names_the_way_out(kernel):
    inputs = random_inputs(128, (3,), jnp.bfloat16)
    with (
        pytest.raises(InputError, match=r"model\.attention=xla"),
        kernels.explaining_kernels(kernel),
    ):
        jax.jit(functools.partial(with_kernel(kernel), (3,)))(*inputs)


@pytest.mark.parametrize(("kernel", "message"), [("cudnn", "no such file"), (None, "cuDNN is old")])
def test_other_failures_are_not_blamed_on_a_kernel(kernel, message):
    with pytest.raises(RuntimeError), kernels.explaining_kernels(kernel):
        raise RuntimeError(message)
