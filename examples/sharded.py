"""Fits an orbit's eccentricity on observations that are sharded over several processes.

    torchrun --nproc-per-node 2 examples/sharded.py

Each rank solves Kepler's equation for its own shard, in as many steps as its lanes need.
"""

import math

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import lanewise as lw

TRUE_ECCENTRICITY = 0.6


def distance_from_sun(mean_anomaly, e):
    x = torch.full_like(mean_anomaly, math.pi)
    while (x - e * x.sin() - mean_anomaly).abs() > 1e-5:
        x = x - (x - e * x.sin() - mean_anomaly) / (1 - e * x.cos())
    return 1 - e * x.cos()


def main():
    dist.init_process_group("gloo")
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    distances = lw.vmap(lw.compile(distance_from_sun), (0, None))

    def replicated(number):
        return distribute_tensor(torch.tensor(number), mesh, [Replicate()])

    anomalies = distribute_tensor(torch.linspace(0, math.pi, 100_001), mesh, [Shard(0)])
    observed = distances(anomalies, replicated(TRUE_ECCENTRICITY))
    e = replicated(0.1).requires_grad_()
    optimiser = torch.optim.SGD([e], 0.5 / len(anomalies))
    for _ in range(30):
        optimiser.zero_grad()
        (distances(anomalies, e) - observed).square().sum().backward()  # summed over the ranks
        optimiser.step()
    print(f"Rank {dist.get_rank()}: {len(anomalies.to_local()):,} lanes, e = {e.item():.4f}")
    dist.barrier()  # so that no rank closes its connections while another uses them
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
