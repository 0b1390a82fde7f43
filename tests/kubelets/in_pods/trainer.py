"""trainer.py [VERSION FOLDER]: publish that checkpoint, if one is named, and print a sample."""

import json
import os
import sys

from enginefleet import Fleet

is_outside = "KUBECONFIG" in os.environ
with (
    Fleet.from_cluster("policy")
    if is_outside
    else Fleet(os.environ["URL"], token=os.environ["TOKEN"]) as fleet
):
    if sys.argv[1:]:
        from safetensors.torch import load_file

        fleet.publish(load_file(f"{sys.argv[2]}/model.safetensors"), version=int(sys.argv[1]))
    ((sample,),) = fleet.generate([[5, 6, 7]], max_tokens=8, temperature=0, ignore_eos=True)
fields = "tokens", "prompt_length", "logprobs", "versions", "resumed_at"
print(json.dumps({field: getattr(sample, field) for field in fields}))
