# shellcheck shell=bash
# Hosts, seen from outside. Each has its own network, mount, UTS, IPC, PID and cgroup
# namespaces; killing its process 1 ends all of it. boot.sh is the view from inside.

make_cgroup() {
  mkdir -p "$1"
  if [ -e "$1/cpuset.cpus" ]; then # an empty cpuset takes no process
    cat "$1/../cpuset.cpus" >"$1/cpuset.cpus"
    cat "$1/../cpuset.mems" >"$1/cpuset.mems"
  fi
}

remove_cgroup() { [ ! -d "$1" ] || find "$1" -depth -type d -exec rmdir {} +; }

# $STATE/cgroups gets a line "CONTROLLERS DIR" per hierarchy. Each DIR is a new child of the
# caller's own cgroup; nothing above it is ever written.
make_lab_cgroups() {
  local name controllers path dir
  name=trimtab-lab-$(cksum <<<"$WORK" | cut -d' ' -f1)
  while IFS=: read -r _ controllers path; do
    dir=/sys/fs/cgroup/${controllers#name=}
    [ -n "$controllers" ] || dir=/sys/fs/cgroup/unified
    [ -d "$dir" ] || continue
    echo "${controllers:-unified} $dir${path%/}/$name" >>"$STATE/cgroups"
    make_cgroup "$dir${path%/}/$name"
  done </proc/self/cgroup
  # Each host weighs as much as a process. With one's weight between them, a busy machine leaves a
  # healthy node no more CPU than a throttled one.
  echo $((1024 * (${#NODES[@]} + 1))) >"$(cgroup cpu .)/cpu.shares"
}

cgroup() { # CONTROLLER HOST
  awk -v controller="$1" -v host="$2" '$1 ~ "(^|,)" controller "(,|$)" {print $2 "/" host}' "$STATE/cgroups"
}

host_gone() { [ -z "$(find "$(cgroup pids "$1")" -name cgroup.procs -exec cat {} + 2>/dev/null)" ]; }

host_init() { # HOST: the PID, as seen from outside, of its process 1
  local pid
  while read -r pid; do
    grep -qP '^NSpid:.*\d\t1$' "/proc/$pid/status" 2>/dev/null || continue
    echo "$pid"
    return 0 # in an EXIT trap, a bare return would give the failed tests' status
  done < <(cat "$(cgroup pids "$1")/cgroup.procs" 2>/dev/null)
  echo "e2e: $1 is not running" >&2
  return 1
}

in_net() { local pid; pid=$(host_init "$1") && nsenter --target "$pid" --net "${@:2}"; }
in_host() {
  local pid
  pid=$(host_init "$1") && nsenter --target "$pid" --net --mount --uts --ipc --pid --cgroup "${@:2}"
}

# The host starts its programs once the caller has given it a network and made $STATE/HOST/wired.
boot_host() {
  local host=$1 dir
  mkdir -p "$STATE/$host"/{log,var/lib,var/log}
  rm -f "$STATE/$host/wired"
  (
    while read -r _ dir; do
      make_cgroup "$dir/$host"
      echo $BASHPID >"$dir/$host/cgroup.procs"
    done <"$STATE/cgroups"
    exec env --ignore-environment --default-signal \
      PATH="$BIN:/usr/sbin:/usr/bin:/sbin:/bin" TRIMTAB_E2E_DIR="$WORK" \
      setsid --fork unshare --net --mount --uts --ipc --pid --cgroup --fork --mount-proc \
      catatonit -- bash "$E2E/lab/boot.sh" "$host"
  ) </dev/null >>"$STATE/$host/log/init.log" 2>&1
  wait_for 10 "$host to boot" host_init "$host"
}

halt_host() {
  local host=$1 dir pid
  if pid=$(host_init "$host" 2>/dev/null); then kill -KILL "$pid"; fi
  # A frozen process cannot die, and a throttled one is slow to.
  find "$(cgroup freezer "$host")" -name freezer.state 2>/dev/null |
    while read -r dir; do echo THAWED >"$dir"; done || true
  dir=$(cgroup cpu "$host")
  [ ! -d "$dir" ] || echo -1 >"$dir/cpu.cfs_quota_us"
  wait_for 30 "$host to stop" host_gone "$host"
  while read -r _ dir; do
    wait_for 10 "removal of $dir/$host" remove_cgroup "$dir/$host"
  done <"$STATE/cgroups"
}

on_every_node() { # CMD...: side by side, each with a node's name as its last argument
  local node pid pids=() status=0
  for node in "${NODES[@]}"; do "$@" "$node" & pids+=($!); done
  for pid in "${pids[@]}"; do wait "$pid" || status=1; done
  return $status
}
