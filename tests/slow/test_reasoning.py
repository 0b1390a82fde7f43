import pytest
from transformers import AutoTokenizer

from enginefleet.api.generation import OPENAI_PATHS
from tests.support.models import SMOL, reciting
from tests.support.seams import STREAM, assert_goes_on, every
from tests.support.serving import ENGINES, Served

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

THOUGHT, ANSWER = "Let me add them", "It is twelve."


@pytest.mark.parametrize("engine", ENGINES)
def test_reasoning_and_its_answer_survive_every_seam(home, models, engine, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(["<think>", "</think>"])
    model = reciting(models, tokenizer, ("\n", f"<think>{THOUGHT}</think>{ANSWER}"), vocab_size=49216)
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path)
    settings = {"replicas": 1, "source": f"file://{tmp_path}", "args": ["--reasoning-parser=qwen3"]}
    with Served.start(home, models, engine, **settings) as served:
        request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30} | STREAM
        (choice,) = assert_goes_on(served, OPENAI_PATHS[1], request, every).values()
    assert (choice["reasoning"], choice["text"], choice["finish"]) == (THOUGHT, ANSWER, "stop")
