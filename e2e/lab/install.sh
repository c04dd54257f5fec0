# shellcheck shell=bash
# What the lab needs of the machine, and the programs that it installs there.

DEBIAN_PACKAGES=(
  buildah busybox-static catatonit containerd containernetworking-plugins curl iproute2 jq
  nftables openssl procps prometheus-node-exporter runc
)

provider_install() {
  check_machine
  apt_install "${DEBIAN_PACKAGES[@]}"
  # Debian's Prometheus lacks Kubernetes service discovery.
  conda_install kubernetes-{server,node,client}="$K8S_VERSION" kubernetes-helm etcd coredns prometheus
}

check_machine() {
  local instead="(or start a Docker engine, and the tests will use kind)"
  ((EUID == 0)) || die "the lab needs root $instead"
  command -v apt-get >/dev/null || die "the lab needs Debian $instead"
  [ -d /sys/fs/cgroup/freezer ] || die "the lab needs cgroup v1 $instead"
  # Each host mounts its own over these directories.
  [[ ! $WORK/ =~ ^/(run|var/lib|var/log)/|[[:space:]] ]] ||
    die "TRIMTAB_E2E_DIR must have no spaces and lie outside /run, /var/lib and /var/log"
}

apt_install() (
  local missing=() package policy=/usr/sbin/policy-rc.d
  for package; do
    [[ $(dpkg-query -Wf '${Status}' "$package" 2>/dev/null) = *'ok installed' ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  if [ ! -e $policy ]; then # keeps apt from starting the packages' services
    trap 'rm -f /usr/sbin/policy-rc.d' EXIT
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod +x $policy
  fi
  quietly apt-get update
  DEBIAN_FRONTEND=noninteractive quietly apt-get install --yes --no-install-recommends "${missing[@]}"
)
