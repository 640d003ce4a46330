name: CI
on: [push, pull_request]
permissions: {contents: read}
jobs:
  ci:
    runs-on: ubuntu-latest
    # The tests make network namespaces and sandboxes, which takes the privileges.
    container: {image: "mambaorg/micromamba:2-debian12", options: --user root --privileged}
    steps:
      - run: apt-get update && apt-get install --yes git && git config --global --add safe.directory '*'
      - uses: actions/checkout@v5
      - run: .ci/run
