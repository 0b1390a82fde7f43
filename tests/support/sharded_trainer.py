"""One of two FSDP2 ranks. It prints how each of four publishes ended."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from enginefleet import Fleet, FleetError


def main(rank, folder, url, token, version):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=int(rank), world_size=2)
    model = AutoModelForCausalLM.from_pretrained(f"{folder}/model", dtype=torch.float32)
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)

    def failing_on_the_second_rank():
        for number, pair in enumerate(model.state_dict().items()):
            if (rank, number) == ("1", 5):
                raise OSError("the stream broke")
            yield pair

    with Fleet(url, token=token) as fleet:
        for weights, options in [
            ({"unknown": torch.zeros(1)} | model.state_dict(), {}),
            (failing_on_the_second_rank(), {"process_group": dist.group.WORLD}),
            (model, {}),
            ({name: tensor * 2 for name, tensor in model.state_dict().items()}, {}),
        ]:
            try:
                print(fleet.publish(weights, version=int(version), **options).commit.method)
            except FleetError as error:
                print(error.code())
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    main(*sys.argv[1:])
