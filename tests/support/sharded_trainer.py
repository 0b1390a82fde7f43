"""One of two FSDP2 ranks. It prints how each of its publishes ended."""

import os
import sys
from contextlib import suppress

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

    doubled = {name: tensor * 2 for name, tensor in model.state_dict().items()}
    with Fleet(url, token=token) as fleet:
        for weights, options in [
            ({"unknown": torch.zeros(1)} | model.state_dict(), {}),
            (failing_on_the_second_rank(), {"process_group": dist.group.WORLD}),
            (model, {}),
            (doubled, {}),
            ({"unknown": torch.zeros(1)} | model.state_dict(), {"wait": False}),
        ]:
            try:
                print(fleet.publish(weights, version=int(version), **options).commit.method)
            except FleetError as error:
                print(error.code())
        pending = fleet.publish(model, version=int(version), wait=False)
        dist.all_reduce(torch.ones(1))  # As training would.
        print(pending.result().version == int(version))
        refused = fleet.publish(doubled, version=int(version), wait=False)
        if rank == "0":  # The other rank is yet to be told, and must not be left alone in a collective.
            with suppress(FleetError):
                refused.result()
        try:
            fleet.publish(model, version=int(version))
        except FleetError as error:
            print(error.code())
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    main(*sys.argv[1:])
