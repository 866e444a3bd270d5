"""Matrix products whose gradients transpose the small operand.

A weight gradient contracts two arrays over their rows, for which XLA on CPU copies the left one
transposed. Left to autodiff that is often the larger one, and the copy costs more than the product.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def contract_rows(
    a: Float[Array, "*batch rows m"], b: Float[Array, "*batch rows n"]
) -> Float[Array, "*batch m n"]:
    if a.shape[-1] > b.shape[-1]:
        return contract_rows(b, a).mT
    return jnp.matmul(a.mT, b)


@jax.custom_vjp
def project(x: Float[Array, "*batch m"], weights: Float[Array, "m n"]) -> Float[Array, "*batch n"]:
    """`x @ weights`, in float32 whatever their type."""
    return jnp.matmul(x, weights, preferred_element_type=jnp.float32)


def _project_backward(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weights = inputs
    gradient = gradient.astype(x.dtype)
    rows = (y.reshape(-1, y.shape[-1]) for y in (x, gradient))
    return gradient @ weights.T, contract_rows(*rows)


project.defvjp(lambda x, weights: (project(x, weights), (x, weights)), _project_backward)
