from itertools import count, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginefleet.controller.plan.tokens import plan_tokens

NUMBERS = count()


def step(entries, *, settled):
    return plan_tokens(entries, lambda: f"made-{next(NUMBERS)}", settled=settled)


def accepted(entries, kind="internal"):
    return entries[f"{kind}.accepted"].split()


@given(st.lists(st.sampled_from(["wait", "wait", "next", "chosen", "overwrite", "remove"]), max_size=6))
def test_no_pod_sends_what_another_refuses_however_far_their_mounts_lag(actions):
    entries = step({}, settled=False).entries
    mounted = [entries]
    for number, action in enumerate([*actions, "wait", "wait"]):
        edits = {
            "next": {"internal.next": ""},
            "chosen": {"internal.next": f"own-{number}"},
            "overwrite": {"internal": f"own-{number}"},
        }
        mounted = mounted[-1:] if action == "wait" else mounted
        entries = entries | edits.get(action, {})
        entries.pop("internal" if action == "remove" else "", None)
        mounted.append(entries := step(entries, settled=action == "wait").entries)
        assert all(accepted(one)[0] in accepted(other) for one, other in product(mounted, mounted))
    assert accepted(entries) == [entries["internal"]]
    assert "internal.next" not in entries
    assert step(entries, settled=True).entries == entries


def test_a_next_token_is_handed_out_only_once_it_is_accepted():
    first = step({}, settled=False).entries
    second = step(first | {"admin.next": "\ufeffnew\r\n"}, settled=False).entries
    assert (second["admin"], accepted(second, "admin")) == (first["admin"], [first["admin"], "new"])
    assert step(second, settled=False).entries == second
    assert accepted(step(second, settled=True).entries, "admin") == ["new", first["admin"]]


def test_removing_both_keys_revokes_at_once():
    first = step({}, settled=False).entries
    second = step({key: value for key, value in first.items() if "admin" not in key}, settled=False).entries
    assert accepted(second, "admin") == [second["admin"]] != [first["admin"]]


@pytest.mark.parametrize("token", ["two words", "line\nbreak", "tökén", "\udcff", "x" * 2000, "admin's"])
def test_an_unfit_token_is_named_and_never_accepted(token):
    first = step({"admin": "admin's"}, settled=False).entries
    plan = step(first | {"inference": token}, settled=True)
    assert "Key inference " in plan.failure.message
    assert token not in plan.failure.message
    assert accepted(plan.entries, "inference") == [first["inference"]]
