# shellcheck shell=bash disable=SC2034
# Paths and small tools for every script here. Sourcing it has no side effect.

E2E=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
ROOT=$(dirname "$E2E")
PYTHON=${TRIMTAB_E2E_PYTHON:-$ROOT/.venv/bin/python}

WORK=$(realpath -m "${TRIMTAB_E2E_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/trimtab/e2e}")
BIN=$WORK/tools/bin
STATE=$WORK/state # one cluster's; all else in $WORK is a cache that outlives it

K8S_VERSION=1.34.3

die() { echo "e2e: $*" >&2; exit 1; }
say() { printf '[%3ds] %s\n' "$SECONDS" "$*"; }

wait_for() { # SECONDS WHAT CMD...
  local end=$((SECONDS + $1)) what=$2; shift 2
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || die "timed out waiting for $what (logs: $STATE)"
    sleep 0.2
  done
}

quietly() { # CMD...: its output is shown only if it fails
  local output
  output=$("$@" 2>&1) || { echo "$output" >&2; return 1; }
}

conda_install() { # PACKAGE...: into $BIN, unless the last call installed the same list
  [ "$(cat "$WORK/tools/packages" 2>/dev/null)" != "$*" ] || return 0
  command -v micromamba >/dev/null || die "micromamba is needed, to install: $*"
  say "installing $*"
  rm -rf "$WORK/tools"
  quietly micromamba create --yes --prefix "$WORK/tools" --channel conda-forge "$@"
  echo "$*" >"$WORK/tools/packages"
}

prometheus_config() { # KUBECONFIG, or nothing inside a pod
  sed "s|@KUBECONFIG@|${1:-}|" "$E2E/prometheus.yml"
}
