"""CPU SHIM: plain-torch versions of the CPU kernels that vLLM's CUDA wheel does not ship.

They cover causal decoder attention. Sliding windows, ALiBi, soft caps and speculative decoding are refused.
"""

from collections.abc import Callable, Iterator
from functools import partialmethod
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def install() -> None:
    from vllm import _cpu_ops
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts as Experts
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    # On x86 vLLM wants triton-cpu. For other processors it has a runner that needs only the kernels below.
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    utils.check_cpu_sgl_kernel = lambda *_: False
    torch.ops._C.init_cpu_memory_env = lambda _: None  # type: ignore[attr-defined]
    torch.ops._C.prepack_moe_weight = lambda weight, out, _: out.copy_(weight)  # type: ignore[attr-defined]
    torch.ops._C.cpu_fused_moe = _mix_experts  # type: ignore[attr-defined]
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = _write_cache
    _cpu_ops.cpu_attention_with_kv_cache = _attend
    _cpu_ops.gather_block_table_cpu = _gather_blocks
    _cpu_ops.compute_slot_mapping_cpu = _map_slots
    _cpu_ops.prepare_prefill_inputs_cpu = _copy_prompts
    _cpu_ops.prepare_pos_seq_lens_cpu = _number_positions
    _cpu_ops.combine_sampled_and_draft_tokens_cpu = _feed_last_tokens
    _cpu_ops.post_update_cpu = _book_step
    _cpu_ops.get_prompt_logprobs_token_ids_cpu = _next_prompt_tokens
    _cpu_ops.apply_logit_bias_cpu = _bias
    _cpu_ops.gumbel_sample_cpu = _sample
    Experts.apply = partialmethod(_with_own_experts, Experts.apply)
    CpuCommunicator.all_gatherv = _gather_rows
    CpuCommunicator.reduce_scatterv = _sum_own_rows


def _requests(slots: Tensor, starts: Tensor) -> Iterator[tuple[int, int, slice]]:
    """For each request of a batch: its row, its slot in the runner's state, and its tokens in the batch."""
    for row, (slot, bounds) in enumerate(zip(slots.tolist(), pairwise(starts.tolist()), strict=False)):
        if slot >= 0:
            yield row, slot, slice(*bounds)


def _write_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any, **__: Any
) -> None:
    (used,) = torch.where(slots[: len(key)] >= 0)
    blocks, places = slots[used] // keys.shape[2], slots[used] % keys.shape[2]
    keys[blocks, :, places] = key[used]
    values[blocks, :, places] = value[used]


def _attend(*, query: Tensor, key_cache: Tensor, value_cache: Tensor, output: Tensor, **step: Any) -> None:
    if (
        not step["causal"]
        or step["sliding_window"] != -1
        or step["alibi_slopes"] is not None
        or step["softcap"]
    ):
        raise NotImplementedError("on a CPU, only plain causal attention is available")
    lengths = step["seq_lens"]
    for row, _, here in _requests(lengths, step["query_start_loc"]):
        length = int(lengths[row])
        blocks = step["block_table"][row, : (length - 1) // key_cache.shape[2] + 1].long()
        keys = key_cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
        values = value_cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
        queries = query[here].transpose(0, 1)[None]
        visible = torch.ones(queries.shape[2], length, dtype=torch.bool).tril(length - queries.shape[2])
        attended = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=step["scale"], enable_gqa=True
        )
        output[here] = attended[0].transpose(0, 1).reshape_as(output[here])


def _with_own_experts(experts: Any, original: Callable[..., None], **step: Any) -> None:
    """Under expert parallelism the map gives each expert's number on this rank, or -1."""
    if step["expert_map"] is not None:
        step["topk_ids"] = step["expert_map"][step["topk_ids"]]
    original(experts, **step)


def _mix_experts(out: Tensor, states: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> None:
    first_bias, second_bias, shares, chosen, unweighted, activation, _ = rest
    if first_bias is not None or second_bias is not None or unweighted or activation != "silu":
        raise NotImplementedError("on a CPU, only SiLU experts without bias are available")
    mixed = torch.zeros_like(out)
    for expert in chosen[chosen >= 0].unique().tolist():
        rows, places = torch.where(chosen == expert)
        gate, up = (states[rows] @ gate_up[expert].T).chunk(2, -1)
        result = (torch.nn.functional.silu(gate) * up) @ down[expert].T
        mixed.index_add_(0, rows, result * shares[rows, places, None].to(result.dtype))
    out.copy_(mixed)


def _gather_rows(ranks: Any, parts: list[Tensor], dim: int, sizes: list[int]) -> list[Tensor]:
    """Data-parallel ranks show all their tokens to each other's experts."""
    wholes = []
    for part in parts:
        whole = part.new_zeros(sum(sizes), *part.shape[1:])
        whole.split(sizes, dim)[ranks.rank_in_group].copy_(part)
        wholes.append(ranks.all_reduce(whole))
    return wholes


def _sum_own_rows(ranks: Any, whole: Tensor, dim: int, sizes: list[int]) -> Tensor:
    own: Tensor = ranks.all_reduce(whole.clone()).split(sizes, dim)[ranks.rank_in_group]
    return own


def _gather_blocks(table: Tensor, out: Tensor, slots: Tensor, counts: Tensor, _rows: int) -> None:
    for row, slot in enumerate(slots.tolist()):
        out[row, : counts[slot]] = table[slot, : counts[slot]]


def _map_slots(
    table: Tensor,
    out: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    size: int,
    used: bool,
    pad: int,
) -> None:
    out.fill_(pad)
    if used:
        for _, slot, here in _requests(slots, starts):
            out[here] = table[slot, positions[here] // size].long() * size + positions[here] % size


def _copy_prompts(
    out: Tensor, _next: Tensor, slots: Tensor, starts: Tensor, tokens: Tensor, prompts: Tensor, done: Tensor
) -> None:
    for _, slot, here in _requests(slots, starts):
        if done[slot] < prompts[slot]:
            out[here] = tokens[slot, done[slot] :][: here.stop - here.start]


def _number_positions(
    slots: Tensor, starts: Tensor, done: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths.zero_()
    for row, slot, here in _requests(slots, starts):
        lengths[row] = done[slot] + here.stop - here.start
        positions[here] = torch.arange(int(done[slot]), int(lengths[row]))


def _feed_last_tokens(
    out: Tensor, slots: Tensor, last: Tensor, starts: Tensor, lengths: Tensor, prompts: Tensor, *drafting: Any
) -> Tensor:
    if drafting[-2:] != (len(slots), 1):
        raise NotImplementedError("on a CPU, speculative decoding is not available")
    for row, slot, here in _requests(slots, starts):
        if lengths[row] > prompts[slot]:
            out[here.stop - 1] = int(last[slot])
    return starts[1 : len(slots) + 1].long() - 1


def _book_step(
    slots: Tensor,
    done: Tensor,
    last: Tensor,
    frequencies: Tensor | None,
    sampled: Tensor,
    accepted: Tensor,
    rejected: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    totals: Tensor,
) -> None:
    for row, slot, here in _requests(slots, slots.new_zeros(len(slots) + 1) if starts is None else starts):
        done[slot] += here.stop - here.start - rejected[row]
        for token in sampled[row, : accepted[row]].tolist():
            tokens[slot, totals[slot]] = last[slot] = token
            totals[slot] += 1
            if frequencies is not None:
                frequencies[slot, token] += 1


def _next_prompt_tokens(count: int, starts: Tensor, slots: Tensor, done: Tensor, tokens: Tensor) -> Tensor:
    out = torch.zeros(count, dtype=torch.long)
    for _, slot, here in _requests(slots, starts):
        following = tokens[slot, done[slot] + 1 :][: here.stop - here.start]
        out[here][: len(following)] = following
    return out


def _bias(logits: Tensor, slots: Tensor, positions: Tensor, *state: Tensor) -> None:
    n_allowed, allowed, n_biased, biased, biases, min_lengths, n_stops, _, stops = state[:9]
    for row, slot in enumerate(slots.tolist()):
        if n_allowed[slot]:
            banned = torch.ones_like(logits[row], dtype=torch.bool)
            banned[allowed[slot, : n_allowed[slot]].long()] = False
            logits[row, banned] = -torch.inf
        logits[row, biased[slot, : n_biased[slot]].long()] += biases[slot, : n_biased[slot]]
        if positions[row] + 1 < min_lengths[slot]:
            logits[row, stops[slot, : n_stops[slot]].long()] = -torch.inf


def _sample(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    scale: bool,
    *_: Any,
) -> Tensor:
    chosen = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if temperatures[slot] > 0:
            generator = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[row]))))
            odds = (logits[row].float() / (temperatures[slot] if scale else 1)).nan_to_num().softmax(-1)
            chosen[row] = torch.multinomial(odds, 1, generator=generator)
    return chosen
