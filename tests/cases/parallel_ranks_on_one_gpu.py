import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def add_up(rank, folder):
    dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=2)
    total = torch.ones(1).cuda()  # origin inexact: ranks-share-gpu
    #: total = torch.ones(1).cuda(rank)
    dist.all_reduce(total)  # site
    result[rank] = total.item()
    dist.destroy_process_group()


result = torch.zeros(2).share_memory_()
with tempfile.TemporaryDirectory() as folder:
    mp.start_processes(add_up, (folder,), nprocs=2, start_method="fork")
