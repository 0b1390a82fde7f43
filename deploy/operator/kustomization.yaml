resources: [operator.yaml]
