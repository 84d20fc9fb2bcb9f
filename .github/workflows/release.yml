name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    defaults:
      run:
        shell: bash -el {0}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: release
          create-args: --override-channels --channel=conda-forge python=3.12 pip cuda-nvcc=13.0
      - name: Check that the tag names this version
        run: test "$GITHUB_REF_NAME" = "v$(python -c 'from keel_setup.project import setting; print(setting("version"))')"
      - name: Build
        run: |
          # Only nvcc is wanted from this environment: the release chooses its own compilers and flags.
          unset CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CMAKE_ARGS CMAKE_PREFIX_PATH
          export CMAKE_INCLUDE_PATH="$CONDA_PREFIX/targets/x86_64-linux/include"
          python -m release
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
