"""Teach the fleet's model to answer with digits: sample from the fleet, take a step, publish.

With the fleet of fleet.yaml running: python examples/train.py [STEPS]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from enginefleet import Fleet, pad

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["How many legs does a cat have?", "How many days are in a week?"]


def reward(text):
    return sum(character.isdigit() for character in text) / max(len(text), 1) + any(map(str.isdigit, text))


def train(fleet, steps):
    """REINFORCE, with the mean of each prompt's samples as the baseline. Yields each step's result."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-6)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    # The engines may hold another run's weights. Samples have to come from the weights being trained.
    fleet.publish(model, version=0, rewind=fleet.version != 0)
    for step in range(1, steps + 1):
        groups = fleet.generate(prompts, n=6, max_tokens=12)
        rewards = torch.tensor([[reward(sample.text) for sample in group] for group in groups])
        advantages = (rewards - rewards.mean(1, keepdim=True)).reshape(-1, 1)

        batch = pad(groups, tokenizer.eos_token_id)
        replies, mask = batch.tokens[:, batch.prompt_length :], batch.action_mask
        logits = model(batch.tokens, batch.attention_mask, logits_to_keep=mask.shape[1] + 1).logits[:, :-1]
        logprobs = logits.log_softmax(-1).gather(2, replies[..., None])[..., 0]
        # The engines round differently, so their samples are slightly off this model's policy.
        weights = (logprobs.detach() - batch.logprobs).exp().clamp(max=2)
        (-(weights * advantages * logprobs * mask).sum() / mask.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield rewards.mean().item(), fleet.publish(model, version=step)


if __name__ == "__main__":
    with Fleet.from_cluster("policy") as policy:
        for mean_reward, published in train(policy, int(sys.argv[1]) if len(sys.argv) > 1 else 10):
            print(f"version {published.version}: mean reward {mean_reward:.2f}")
