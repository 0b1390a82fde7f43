# Moves the fleet to another checkpoint with no pod restart. To go on, or back, edit this and apply it again.
# A rollout is either declared like this or published by a trainer: delete the one before you use the other.
apiVersion: enginefleet.io/v1alpha1
kind: ModelRollout
metadata:
  name: policy
spec:
  fleet: policy
  version: 1
  source: hf://HuggingFaceTB/SmolLM2-135M-Instruct@main
