"""One of torchrun's processes. It trains in several ways, and writes down what it saw."""

import json
import sys
from pathlib import Path

import peft
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from enginefleet import Fleet
from tests.support import grpo


def main(folder, output, url, token):
    dist.init_process_group("gloo")
    seen = {}
    with Fleet(url, token=token) as fleet:
        for name in ("ddp", "fsdp2", "fsdp2 with lora"):
            sharding = {} if name == "ddp" else {"distributed_config": DistributedConfig(fsdp_size=2)}
            lora = peft.LoraConfig(target_modules="all-linear") if "lora" in name else None
            # 12 samples in each process split a group of 8, and the two need different numbers of turns.
            trainer = grpo.make_trainer(
                folder,
                output,
                fleet,
                model=AutoModelForCausalLM.from_pretrained(folder, **sharding),
                chat=True,
                options={"tools": [grpo.hint], "peft_config": lora},
                max_steps=3,
                max_completion_length=12,
                per_device_train_batch_size=12,
                learning_rate=3e-3,
            )
            trainer.train()
            seen[name] = {
                "gaps": grpo.logged(trainer, grpo.GAP) + grpo.logged(trainer, "fleet/logprob_gap"),
                "version": fleet.version,
                "sharded": any(isinstance(each, dist.tensor.DTensor) for each in trainer.model.parameters()),
            }
    Path(output, f"{fleet.tag}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
