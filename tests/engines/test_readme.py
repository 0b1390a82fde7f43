"""The README's training loop, as it stands there."""

import copy
import shutil

import pytest

from tests.support.manual import README, blocks
from tests.support.models import reciting

TEXTS = [" Yes.", " No!", " Maybe?"]
"""What each version answers. Replies this short keep the loop's 512 tokens from being used up."""


class EnoughError(Exception):
    pass


def test_the_loop_samples_from_what_it_has_published(served, tokenizer, tmp_path, monkeypatch):
    steps = [reciting(served.models, tokenizer, (":", text)) for text in TEXTS]
    seen = []

    def train(model, groups):
        seen.append([(sample.text, set(sample.versions)) for group in groups for sample in group])
        if len(seen) == len(steps):
            raise EnoughError
        model.load_state_dict(steps[len(seen)].state_dict())

    # As a reader has it: a fleet at version 0, in the namespace of the kubeconfig.
    cluster = served.cluster
    kubeconfig = shutil.copy(cluster.home.kubeconfig, tmp_path)
    choice = "config", "set-context", "--current", "--namespace", cluster.namespace
    cluster.run(cluster.home.programs / "kubectl", "--kubeconfig", kubeconfig, *choice)
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    served.reconnect()
    served.client.publish(steps[0], version=0, rewind=True)

    (snippet,) = blocks(README, "python")
    names = {"prompts": ["Question:"], "model": copy.deepcopy(steps[0]), "train": train}
    try:
        with pytest.raises(EnoughError):
            exec(snippet, names)
    finally:
        if "fleet" in names:
            names["fleet"].close()
        # The next test finds a version of its own record, and a client that is not fenced.
        served.reconnect()
        served.skip_versions(len(steps))
        served.publish()
    assert seen == [[(text, {version})] * 8 for version, text in enumerate(TEXTS)]
