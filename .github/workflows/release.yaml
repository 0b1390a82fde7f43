# On the tag vVERSION: the images and the chart go to this repository's packages, and the wheel to its releases.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  test:
    uses: ./.github/workflows/test.yaml

  version:
    runs-on: ubuntu-24.04
    outputs:
      prefix: ${{ steps.names.outputs.prefix }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - name: The tag must be the package's version
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - id: names
        run: echo "prefix=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_OUTPUT"

  images:
    needs: [test, version]
    # The engines' images take tens of GB. If that is too much for a runner, name a larger one in this variable.
    runs-on: ${{ vars.IMAGE_RUNNER || 'ubuntu-24.04' }}
    permissions: {contents: read, packages: write}
    strategy:
      matrix:
        image: [operator, vllm, sglang, trtllm]
    env:
      PREFIX: ${{ needs.version.outputs.prefix }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - name: Make room
        if: runner.environment == 'github-hosted'
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /opt/hostedtoolcache
      - run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
        env: {GH_TOKEN: "${{ github.token }}"}
      - run: make image-${{ matrix.image }}

  publish:
    needs: [images, version]
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    env:
      PREFIX: ${{ needs.version.outputs.prefix }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version-file: .python-version}
      - run: pip install --constraint requirements.lock hatchling && hatchling build
      - name: Package the chart, with these images as its default
        run: |
          sed -i "s|localhost/enginefleet|$PREFIX|" charts/enginefleet/values.yaml
          helm package charts/enginefleet --destination dist
      - env: {GH_TOKEN: "${{ github.token }}"}
        run: |
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          helm push dist/*.tgz "oci://$PREFIX/charts"
          awk '/^## / {section++; next} section == 1' CHANGELOG.md > notes.md
          gh release create "$GITHUB_REF_NAME" --notes-file notes.md dist/*
