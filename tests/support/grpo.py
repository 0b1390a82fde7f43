"""A task that a tiny model learns in 50 steps: repeat the digit after the one in the prompt."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support.cluster import eventually, process_of

DIGITS = "0123"
LENGTH = 4
STEPS, KILLED_AT = 50, 15
GAP = "sampling/sampling_logp_difference/max"
CALL = '<tool_call>{"name": "hint", "arguments": {}}</tool_call>'
_MARKS = ["<unk>", "<end>", "<user>", "<assistant>", "<tool>", "<shout>", CALL]
_WORDS = [*_MARKS, *"0123456789?"]  # An engine's check of its swaps needs 18 tokens.
_CHAT = (
    "{{ '<shout>' if shout }}{% for message in messages %}<{{ message.role }}>{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>"
    "{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)
_RESPONSE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<assistant>",
    "fields": {
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<end>", "content": "text"},
    },
}


def save_model(folder, architecture="Llama", **changes):
    """Random weights, and one token for each digit and for a whole tool call."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: number for number, word in enumerate(_WORDS)}, [], unk_token="<unk>")
    )
    words.decoder = tokenizers.decoders.Fuse()
    words.add_tokens(_MARKS[2:])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="<unk>", eos_token="<end>", chat_template=_CHAT
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = getattr(transformers, f"{architecture}Config")(
        vocab_size=len(_WORDS),
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        initializer_range=0.05,
        bos_token_id=None,
        eos_token_id=_WORDS.index("<end>"),
        **changes,
    )
    getattr(transformers, f"{architecture}ForCausalLM")(config).save_pretrained(folder)
    return folder


def reward(completion_ids, answer, **_):
    return [
        ids.count(_WORDS.index(digit)) / LENGTH for ids, digit in zip(completion_ids, answer, strict=True)
    ]


def hint() -> str:
    """Give a hint."""
    return "3"


def make_trainer(folder, output, fleet, *, chat=False, model=None, options=None, **config):
    """`options` are the trainer's, and the rest the config's."""
    from datasets import Dataset
    from transformers import AutoTokenizer, PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    from enginefleet.integrations.trl import attach

    rows = [
        {"prompt": [{"role": "user", "content": digit}] if chat else digit, "answer": following}
        for digit, following in zip(DIGITS, DIGITS[1:] + DIGITS[0], strict=True)
    ]
    defaults = {
        "max_steps": 2,
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": 16,
        "num_generations": 8,
        "max_completion_length": LENGTH,
        "learning_rate": 3e-4,
        "lr_scheduler_type": "constant",
        "shuffle_dataset": False,
        "use_cpu": True,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.response_template = _RESPONSE
    trainer = GRPOTrainer(
        model or str(folder),
        reward,
        GRPOConfig(str(output), **defaults | config),
        Dataset.from_list(rows * 2),
        Dataset.from_list(rows),
        tokenizer,
        **options or {},
    )
    trainer.remove_callback(PrinterCallback)
    attach(trainer, fleet)
    return trainer


def train_through_a_kill(folder, output, cluster, fleet):
    """One engine gets SIGKILL as soon as the weights for that step's samples are served."""
    from transformers import TrainerCallback

    victims, kills = process_of(cluster.engines()[0]).children(recursive=True), []
    assert victims

    def kill():
        eventually(lambda: fleet.version >= KILLED_AT - 1)
        for process in victims:
            process.kill()

    class Killer(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == KILLED_AT - 1:
                kills.append(pool.submit(kill))

        def on_step_end(self, *_, **__):
            for each in kills:
                each.result()

    trainer = make_trainer(folder, output, fleet, max_steps=STEPS, options={"callbacks": [Killer()]})
    with ThreadPoolExecutor() as pool:
        trainer.train()
    assert kills
    return trainer


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]
