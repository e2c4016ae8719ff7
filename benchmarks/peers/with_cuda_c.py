"""Kernels written in CUDA C, a thread for each example, compiled by NVRTC with its defaults."""

import ctypes

import torch
from cuda.bindings import driver, nvrtc

SOURCE = r"""
extern "C" __global__ void mandelbrot(const float* cxs, const float* cys, long long* out, int n) {
    int lane = blockIdx.x * blockDim.x + threadIdx.x;
    if (lane >= n) return;
    float cx = cxs[lane], cy = cys[lane], x = 0, y = 0;
    int steps = 0;
    for (; x * x + y * y <= 4 && steps < 256; steps++) {
        float next = x * x - y * y + cx;
        y = 2 * x * y + cy;
        x = next;
    }
    out[lane] = steps;
}

extern "C" __global__ void kepler(const float* means, const float* es, float* out, int n) {
    int lane = blockIdx.x * blockDim.x + threadIdx.x;
    if (lane >= n) return;
    float mean = means[lane], e = es[lane], x = 3.14159265f;
    for (int step = 0; step < 50; step++) {
        float s, c;
        sincosf(x, &s, &c);
        float error = x - e * s - mean;
        if (fabsf(error) <= 1e-5f) break;
        x -= error / (1 - e * c);
    }
    out[lane] = x;
}

__device__ float2 field(float x, float v, float mu) { return {v, mu * (1 - x * x) * v - x}; }

extern "C" __global__ void van_der_pol(const float2* starts, const float* mus, float2* out, int n) {
    int lane = blockIdx.x * blockDim.x + threadIdx.x;
    if (lane >= n) return;
    float2 y = starts[lane];
    float mu = mus[lane], t = 0, h = 0.01f;
    while (t < 5 - 1e-6f) {
        h = fminf(h, 5 - t);
        float2 k1 = field(y.x, y.y, mu);
        float2 k2 = field(y.x + h / 2 * k1.x, y.y + h / 2 * k1.y, mu);
        float2 k3 = field(y.x + 0.75f * h * k2.x, y.y + 0.75f * h * k2.y, mu);
        float2 next = {y.x + h * (2 * k1.x + 3 * k2.x + 4 * k3.x) / 9,
                       y.y + h * (2 * k1.y + 3 * k2.y + 4 * k3.y) / 9};
        float2 k4 = field(next.x, next.y, mu);
        float error = fmaxf(fabsf(h * (-5 * k1.x + 6 * k2.x + 8 * k3.x - 9 * k4.x) / 72),
                            fabsf(h * (-5 * k1.y + 6 * k2.y + 8 * k3.y - 9 * k4.y) / 72));
        if (error <= 1e-4f) {
            t += h;
            y = next;
        }
        h *= fminf(fmaxf(0.9f * powf(1e-4f / (error + 1e-12f), 1.0f / 3), 0.2f), 5);
    }
    out[lane] = y;
}
"""

_THREADS = 256


def _checked(reply):
    status, *results = reply
    if status:
        raise RuntimeError(f"CUDA reported {status.name}")
    return results[0] if results else None


def cubin(major, minor):
    program = _checked(nvrtc.nvrtcCreateProgram(SOURCE.encode(), b"peers.cu", 0, [], []))
    _checked(nvrtc.nvrtcCompileProgram(program, 1, [f"-arch=sm_{major}{minor}".encode()]))
    code = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, code))
    return code


def _launcher(name, first, second, dtype):
    functions = []
    kinds = (*[ctypes.c_void_p] * 3, ctypes.c_int)
    shape = (-(-len(first) // _THREADS), 1, 1, _THREADS, 1, 1)

    def run():
        if not functions:
            module = _checked(driver.cuModuleLoadData(cubin(*torch.cuda.get_device_capability())))
            functions.append(_checked(driver.cuModuleGetFunction(module, name.encode())))
        out = torch.empty_like(first, dtype=dtype)
        values = first.data_ptr(), second.data_ptr(), out.data_ptr(), len(first)
        stream = torch.cuda.current_stream().cuda_stream
        _checked(driver.cuLaunchKernel(functions[0], *shape, 0, stream, (values, kinds), 0))
        return out

    return run


def mandelbrot(cx, cy):
    return _launcher("mandelbrot", cx, cy, torch.int64)


def kepler(mean, e):
    return _launcher("kepler", mean, e, torch.float32)


def van_der_pol(y, mu):
    return _launcher("van_der_pol", y, mu, torch.float32)
