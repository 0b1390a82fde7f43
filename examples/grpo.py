"""The task of train.py with TRL's GRPOTrainer, which samples from the fleet and publishes each step to it.

With the fleet of fleet.yaml running: python examples/grpo.py [STEPS]
"""

import sys

import torch
from datasets import Dataset
from train import MODEL, QUESTIONS, reward
from trl import GRPOConfig, GRPOTrainer

from enginefleet import Fleet
from enginefleet.integrations.trl import attach


def digits(completions, **_):
    return [reward(message["content"]) for (message,) in completions]


dataset = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in QUESTIONS])
config = GRPOConfig(
    max_steps=int(sys.argv[1]) if len(sys.argv) > 1 else 10,
    per_device_train_batch_size=12,
    num_generations=6,
    max_completion_length=12,
    learning_rate=3e-6,
    bf16=torch.cuda.is_available(),
    logging_steps=1,
    save_strategy="no",
)
trainer = GRPOTrainer(MODEL, digits, config, dataset)
with Fleet.from_cluster("policy") as fleet:
    attach(trainer, fleet)
    trainer.train()
    print(f"The fleet serves version {fleet.version}")
