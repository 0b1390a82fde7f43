"""A publish by broadcast, beside the same broadcast driven by hand into the same two SGLang engines.

vLLM has no gloo back end of its own, so it cannot be driven by hand on a CPU.
"""

import statistics
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.fleets import download, running_fleet
from benchmarks.harness import isolate, report, require, settle, shape, timed
from tests.support.cluster import process_of
from tests.support.stock import Stock

ENGINES, HOST, PORT, NAME = 2, "127.0.0.1", 29500, "byhand"
DENSE_SHARE = 0.5


class ByHand:
    """SGLang's fastest way: one flat bucket, with running requests and caches kept.

    Buckets of 8 to 64 MiB, each cast while the last is on its way, take 1.5 to 3.6 times as long.
    """

    def __init__(self, stocks):
        self._stocks, self._pool = stocks, ThreadPoolExecutor(len(stocks))
        meeting = {"master_address": HOST, "master_port": PORT, "world_size": ENGINES + 1, "backend": "gloo"}
        joining = [
            self._pool.submit(
                stock.post, "/init_weights_update_group", rank_offset=rank, group_name=NAME, **meeting
            )
            for rank, stock in enumerate(stocks, 1)
        ]
        store = dist.TCPStore(HOST, PORT, ENGINES + 1, True, timedelta(minutes=5))
        for prefix in (NAME, f"{NAME}/", "cpu/"):
            store = dist.PrefixStore(prefix, store)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=HOST)]
        self._group = dist.ProcessGroupGloo(store, 0, ENGINES + 1, options)
        for call in joining:
            call.result()
        self._bucket = torch.empty(0, dtype=torch.bfloat16)

    @torch.no_grad()
    def update(self, model):
        weights = dict(model.named_parameters())
        sizes = [each.numel() for each in weights.values()]
        for part, weight in zip(self._bucket.resize_(sum(sizes)).split(sizes), weights.values(), strict=True):
            part.copy_(weight.view(-1))
        described = {
            "names": list(weights),
            "dtypes": ["bfloat16"] * len(weights),
            "shapes": [list(each.shape) for each in weights.values()],
        }

        def receive(stock):
            stock.post("/pause_generation", mode="in_place")
            stock.post("/begin_weight_update")
            options = {"group_name": NAME, "flush_cache": False, "load_format": "flattened_bucket"}
            stock.post("/update_weights_from_distributed", **described, **options)
            stock.post("/end_weight_update")
            stock.post("/continue_generation", torch_empty_cache=False)

        receiving = self._pool.map(receive, self._stocks)
        self._group.broadcast(self._bucket.view(torch.uint8), 0).wait()
        list(receiving)


def main():
    folder = isolate(partial(download, "sglang"))
    from benchmarks.training import MAIN_SHARE, Trainer

    trainer, figures = Trainer(folder), {}
    with running_fleet("sglang", folder, ENGINES, method="nccl") as (cluster, fleet):
        stocks = [Stock(process_of(pod)) for pod in cluster.engines()]
        by_hand = ByHand(stocks)
        fleet.publish(trainer.model, version=1)
        for name, megabits, share, repeats in (
            ("loopback", None, MAIN_SHARE, 15),
            ("loopback, dense", None, DENSE_SHARE, 5),
            ("1 Gbit/s", 1000, MAIN_SHARE, 3),
        ):
            if megabits:
                shape([], megabits)  # One link for all, since SGLang's ranks share an address.
            times = {"ours": [], "byHand": []}
            for _ in range(1 + repeats):  # The first warms both ways up.
                trainer.step(share)
                settle()
                times["ours"].append(timed(partial(fleet.publish, trainer.model, version=fleet.version + 1)))
                published = [stock.checksums() for stock in stocks]
                settle()
                times["byHand"].append(timed(partial(by_hand.update, trainer.model)))
                require(
                    [stock.checksums() for stock in stocks] == published, "the two ways give other weights"
                )
            row = figures[name] = {
                f"{way}Ms": round(1000 * statistics.median(each[1:])) for way, each in times.items()
            }
            row["ratio"] = round(row["byHandMs"] / row["oursMs"], 2)
            rounds = [hand / ours for ours, hand in zip(times["ours"], times["byHand"], strict=True)][1:]
            row["spread"] = [round(min(rounds), 2), round(max(rounds), 2)]
            print(name, row, flush=True)
        trainer.step(MAIN_SHARE)
        by_hand.update(trainer.model)
        for stock, before in zip(stocks, published, strict=True):
            require(stock.checksums() != before, "the update by hand loads nothing")
    report("group", figures["loopback"]["ratio"], links=figures)


if __name__ == "__main__":
    main()
