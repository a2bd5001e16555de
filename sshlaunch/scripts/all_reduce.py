"""The all-reduce of `sshlaunch check`. Each rank checks the sum, and rank 0 leaves the timing in a file."""

import json
import os
import sys
import time


def main() -> None:
    print("importing torch")
    import torch
    import torch.distributed as dist

    on_gpu = torch.cuda.is_available() and dist.is_nccl_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    print("joining the group")
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def timed(tensor: "torch.Tensor") -> float:
        # Small whole numbers, whose sum is exact in any order.
        tensor.fill_(rank % 7 + 1)
        dist.all_reduce(torch.zeros(1, device=device))
        if on_gpu:
            torch.cuda.synchronize()
        began = time.perf_counter()
        dist.all_reduce(tensor)
        if on_gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - began
        if not bool((tensor == sum(other % 7 + 1 for other in range(ranks))).all()):
            raise ArithmeticError("the all-reduce gave a wrong sum")
        print(f"all-reduce in {seconds:.4f} s")
        return seconds

    size = (256 if on_gpu else 8) << 20
    values = torch.empty(size // 4, dtype=torch.float32, device=device)
    # The first also pays for making the connections.
    times = sorted([timed(values) for _ in range(6)][1:])
    if rank == 0:
        found = {
            "backend": dist.get_backend(),
            "ranks": ranks,
            "bytes": size,
            "seconds": times[len(times) // 2],
        }
        with open(os.path.join(os.path.dirname(sys.argv[0]), "timing.json"), "w") as file:
            json.dump(found, file)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
