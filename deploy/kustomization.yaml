# The CRDs and the operator, without Helm. Name your image below, then: kubectl apply -k deploy
namespace: enginefleet
resources:
  - namespace.yaml
  - ../charts/enginefleet/generated
  - operator
images:
  - name: localhost/enginefleet/operator
    newName: localhost/enginefleet/operator
# Fleets' images then come from the same place as the operator's, with the same tag.
replacements:
  - source: {kind: Deployment, fieldPath: spec.template.spec.containers.0.image, options: {delimiter: "/operator:", index: 0}}
    targets:
      - select: {kind: Deployment}
        fieldPaths: ["spec.template.spec.containers.0.env.[name=IMAGE_PREFIX].value"]
  - source: {kind: Deployment, fieldPath: spec.template.spec.containers.0.image, options: {delimiter: "/operator:", index: 1}}
    targets:
      - select: {kind: Deployment}
        fieldPaths: ["spec.template.spec.containers.0.env.[name=IMAGE_TAG].value"]
