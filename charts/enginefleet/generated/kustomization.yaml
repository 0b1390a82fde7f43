# For deploy/, since kustomize reads other folders only through a file like this.
resources: [crds.yaml]
