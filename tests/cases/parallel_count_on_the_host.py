import torch
import torch.distributed as dist

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
try:
    result = torch.tensor([3])  # origin: cpu-tensor-in-collective
    #: result = torch.tensor([3], device="cuda")
    dist.all_reduce(result)  # site
finally:
    dist.destroy_process_group()
