"""JAX: ``jit`` of ``vmap`` of ``while_loop``."""

import math
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the GPU is shared with torch

import jax
import jax.numpy as jnp
from jax import lax


def _jitted(function, *tensors):
    try:
        device = jax.devices("gpu" if tensors[0].is_cuda else "cpu")[0]
    except RuntimeError as error:
        raise ImportError("this JAX has no GPU back end") from error
    arrays = [jax.device_put(tensor.cpu().numpy(), device) for tensor in tensors]
    compiled = jax.jit(function)
    return lambda: jax.block_until_ready(compiled(*arrays))


def mandelbrot(cx, cy):
    def escape_time(cx, cy):
        def goes_on(state):
            x, y, steps = state
            return (x * x + y * y <= 4) & (steps < 256)

        def step(state):
            x, y, steps = state
            return x * x - y * y + cx, 2 * x * y + cy, steps + 1

        return lax.while_loop(goes_on, step, (jnp.zeros_like(cx), jnp.zeros_like(cy), 0))[2]

    return _jitted(jax.vmap(escape_time), cx, cy)


def kepler(mean, e):
    def eccentric_anomaly(mean, e):
        def step(state):
            x, error, steps = state
            x = x - error / (1 - e * jnp.cos(x))
            return x, x - e * jnp.sin(x) - mean, steps + 1

        x = jnp.full_like(mean, math.pi)
        start = x, x - e * jnp.sin(x) - mean, 0
        return lax.while_loop(lambda s: (abs(s[1]) > 1e-5) & (s[2] < 50), step, start)[0]

    return _jitted(jax.vmap(eccentric_anomaly), mean, e)


def van_der_pol(y, mu):
    def solve(y, mu):
        def field(v):
            return jnp.stack([v[1], mu * (1 - v[0] * v[0]) * v[1] - v[0]])

        def step(state):
            y, t, h = state
            h = jnp.minimum(h, 5 - t)
            k1 = field(y)
            k2 = field(y + h / 2 * k1)
            k3 = field(y + 0.75 * h * k2)
            proposal = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
            error = abs(h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * field(proposal)) / 72).max()
            accepted = error <= 1e-4
            growth = jnp.clip(0.9 * (1e-4 / (error + 1e-12)) ** (1 / 3), 0.2, 5)
            return jnp.where(accepted, proposal, y), jnp.where(accepted, t + h, t), h * growth

        start = y, jnp.zeros_like(mu), jnp.full_like(mu, 0.01)
        return lax.while_loop(lambda state: state[1] < 5 - 1e-6, step, start)[0]

    return _jitted(jax.vmap(solve), y, mu)


def equilibrium(x, gain, weight):
    def settle(x, gain, weight):
        def step(state):
            new = jnp.tanh(gain * (weight @ state[0]) + x)
            return new, abs(new - state[0]).max()

        return lax.while_loop(lambda state: state[1] > 1e-5, step, (jnp.zeros_like(x), jnp.inf))[0]

    return _jitted(jax.vmap(settle, (0, 0, None)), x, gain, weight)


def nearest(a, b):
    return _jitted(lambda a, b: ((a[:, None] - b) ** 2).sum(-1).argmin(1), a, b)


def attention(q, k, v):
    return _jitted(lambda q, k, v: jax.nn.softmax(q @ k.swapaxes(-1, -2) / 8) @ v, q, k, v)
