# A tag v<version> is released under its own name. A push to main is released under the hash of its native sources,
# where install.py looks for it, unless that release is there already.
name: Release

on:
  push:
    branches: [main]
    tags: ["v*"]

# Only the last job may write, and it runs nothing but the runner's own gh.
permissions:
  contents: read

env:
  GH_REPO: ${{ github.repository }}

jobs:
  name:
    runs-on: ubuntu-24.04
    outputs:
      tag: ${{ steps.tag.outputs.tag }}
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683 # v4.2.2
        with:
          persist-credentials: false
      - name: Name the release, unless it is published
        id: tag
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          if [ "$GITHUB_REF_TYPE" = tag ]; then
            tag=$(python3 -c 'from keel_setup.project import version_tag; print(version_tag())')
            test "$tag" = "$GITHUB_REF_NAME"
          else
            tag=$(python3 -c 'from keel_setup.project import source_tag; print(source_tag())')
          fi
          if [ "$(gh release view "$tag" --json isDraft --jq .isDraft)" != false ]; then
            echo "tag=$tag" >> "$GITHUB_OUTPUT"
          fi

  build:
    needs: name
    if: needs.name.outputs.tag
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683 # v4.2.2
        with:
          persist-credentials: false
      - name: Make room for the environments of torch
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /opt/hostedtoolcache
      - name: Build and test the full matrix
        run: |
          docker run --rm --init --shm-size 2g --volume "$PWD:/checkout" python:3.11-bookworm bash -ec '
            cp -r /checkout /keel
            bash /keel/.ci/run --full
            cp -r /keel/dist /checkout'
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        with:
          name: dist
          path: dist
          if-no-files-found: error

  publish:
    needs: [name, build]
    runs-on: ubuntu-24.04
    concurrency: ${{ needs.name.outputs.tag }}
    permissions:
      actions: read
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      TAG: ${{ needs.name.outputs.tag }}
    steps:
      - name: Publish
        run: |
          # gh uploads to a draft, which stays behind if its job is killed.
          case "$(gh release view "$TAG" --json isDraft --jq .isDraft)" in
            false) exit ;;
            true) gh release delete "$TAG" --yes ;;
          esac
          gh run download "$GITHUB_RUN_ID" --name dist --dir dist
          if [ "$GITHUB_REF_TYPE" = tag ]; then
            gh release create "$TAG" dist/* --verify-tag --generate-notes
          else
            gh release create "$TAG" dist/* --target "$GITHUB_SHA" --prerelease \
              --title "Binaries for ${GITHUB_SHA::7}" --notes "install.py downloads these for a clone of main."
          fi
