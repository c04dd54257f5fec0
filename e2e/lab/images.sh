# shellcheck shell=bash source-path=SCRIPTDIR/.. disable=SC2153
# Building images with no registry and no network, and loading them on the nodes.

source "$E2E/lab/base-images.sh"

IMAGES=$WORK/images # an OCI layout per image

# In namespaces of its own, a build reaches no network and leaves no mount behind.
builder() {
  unshare --net --mount buildah --storage-driver overlay \
    --root "$WORK/buildah/root" --runroot "$WORK/buildah/run" "$@"
}

provider_build() {
  local name=$1 context=$2; shift 2
  make_base_images
  download_wheels
  build_image "$name" "$context" "$@" --build-arg BASE=localhost/python:e2e \
    --volume "$WORK/wheels:/wheels:ro" --volume "$E2E/lab/pip.conf:/etc/pip.conf:ro"
}

build_image() { # NAME DIR [ARG...]
  local tag=localhost/$1:e2e
  quietly builder build --isolation chroot --pull-never --layers --tag "$tag" "${@:3}" "$2"
  export_image "$tag" "$IMAGES/$1"
}

# buildah's own oci: transport compresses every layer at every push, which would be the slowest
# step after a source edit. Its dir: transport does not, and is only an index short of a layout.
export_image() { # TAG LAYOUT
  local blobs=$2/blobs/sha256 digest
  rm -rf "$2"
  mkdir -p "$blobs"
  quietly builder push --disable-compression --format oci "$1" "dir:$blobs"
  digest=$(sha256sum <"$blobs/manifest.json" | cut -d' ' -f1)
  mv "$blobs/manifest.json" "$blobs/$digest"
  rm "$blobs/version"
  echo '{"imageLayoutVersion": "1.0.0"}' >"$2/oci-layout"
  cat >"$2/index.json" <<JSON
{"schemaVersion": 2, "manifests": [{"mediaType": "application/vnd.oci.image.manifest.v1+json",
  "digest": "sha256:$digest", "size": $(stat --format %s "$blobs/$digest"),
  "annotations": {"io.containerd.image.name": "$1"}}]}
JSON
}

download_wheels() {
  local requirements
  requirements=$("$PYTHON" "$E2E/lab/requirements.py" "$ROOT/pyproject.toml" operator)
  [ "$(cat "$WORK/wheels/requirements.txt" 2>/dev/null)" != "$requirements" ] || return 0
  say "downloading the image's dependencies"
  quietly "$PYTHON" -m pip wheel --wheel-dir "$WORK/wheels" --requirement /dev/stdin <<<"$requirements"
  echo "$requirements" >"$WORK/wheels/requirements.txt"
}

provider_load() { on_every_node load_on_node "$1"; }
load_on_node() { import_image "$1" in_host "$2"; }

# Sends only the blobs that the node lacks, so that a source edit costs one small layer.
import_image() { # NAME [COMMAND THAT ENTERS THE NODE...]
  local layout=$IMAGES/$1; shift
  local ctr=("$@" ctr --namespace k8s.io)
  comm -23 <(ls "$layout/blobs/sha256") <("${ctr[@]}" content ls --quiet | cut -d: -f2 | sort) |
    sed 's|^|blobs/sha256/|' |
    tar --create --directory "$layout" --blocking-factor 1 oci-layout index.json --files-from - |
    quietly "${ctr[@]}" images import -
}
