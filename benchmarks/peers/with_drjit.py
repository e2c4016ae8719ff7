"""Dr.Jit's LLVM back end, with symbolic loops."""

import ctypes.util
import math
import os

import torch

# Dr.Jit takes the first LLVM that it finds, and aborts on some old ones.
if "DRJIT_LIBLLVM_PATH" not in os.environ and (library := ctypes.util.find_library("LLVM-19")):
    os.environ["DRJIT_LIBLLVM_PATH"] = library

import drjit as dr

if not dr.has_backend(dr.JitBackend.LLVM):
    raise ImportError("Dr.Jit found no LLVM; install libllvm19 or set DRJIT_LIBLLVM_PATH")

from drjit.llvm import Array2f, Float, Int, ad

dr.set_thread_count(torch.get_num_threads())


def _waiting(function, *arrays):
    def run():
        result = function(*arrays)
        dr.eval(result)
        dr.sync_thread()
        return result

    dr.make_opaque(arrays)
    return run


@dr.syntax
def _escape_time(cx, cy):
    x, y, steps = Float(0), Float(0), Int(0)
    while (x * x + y * y <= 4) & (steps < 256):
        x, y = x * x - y * y + cx, 2 * x * y + cy
        steps += 1
    return steps


def mandelbrot(cx, cy):
    return _waiting(_escape_time, Float(cx.numpy()), Float(cy.numpy()))


@dr.syntax
def _eccentric_anomaly(mean, e):
    x, steps = dr.full(type(mean), math.pi, len(mean)), dr.int32_array_t(mean)(0)
    going = dr.mask_t(mean)(True)
    while dr.hint(going, max_iterations=50):
        sin, cos = dr.sincos(x)
        error = x - e * sin - mean
        going = abs(error) > 1e-5
        x = dr.select(going, x - error / (1 - e * cos), x)
        steps += 1
        going &= steps < 50
    return x


def kepler(mean, e):
    return _waiting(_eccentric_anomaly, Float(mean.numpy()), Float(e.numpy()))


def kepler_gradient(mean, e):
    def both(mean, e):
        mean, e = ad.Float(mean), ad.Float(e)
        dr.enable_grad(mean, e)
        x = _eccentric_anomaly(mean, e)
        dr.backward(x)
        return dr.detach(x), dr.grad(mean), dr.grad(e)

    return _waiting(both, Float(mean.numpy()), Float(e.numpy()))


def _field(v, mu):
    return Array2f(v[1], mu * (1 - v[0] * v[0]) * v[1] - v[0])


@dr.syntax
def _solve(start, mu):
    y, t, h = Array2f(start), Float(0), Float(0.01)
    while t < 5 - 1e-6:
        h = dr.minimum(h, 5 - t)
        k1 = _field(y, mu)
        k2 = _field(y + h / 2 * k1, mu)
        k3 = _field(y + 0.75 * h * k2, mu)
        proposal = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        error = dr.max(abs(h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * _field(proposal, mu)) / 72))
        accepted = error <= 1e-4
        t, y = dr.select(accepted, t + h, t), dr.select(accepted, proposal, y)
        h = h * dr.clip(0.9 * (1e-4 / (error + 1e-12)) ** (1 / 3), 0.2, 5)
    return y[0], y[1]


def van_der_pol(y, mu):
    run = _waiting(_solve, Array2f(y.T.contiguous().numpy()), Float(mu.numpy()))
    run.answer = lambda columns: torch.stack([column.torch() for column in columns], 1)
    return run
