#!/bin/bash
# Runs the end-to-end tests: e2e/run.sh [pytest arguments]
#
# Starts a cluster and takes it down again, however the run ends. A cluster that was started
# with `cluster.sh up` is used instead, and left running.
set -euo pipefail
# shellcheck source=e2e/common.sh
source "$(dirname "$0")/common.sh"

lock_work_directory
if [ -e "$STATE/keep" ] && provider_running; then
  build_images
  load_images
else
  trap abandon_cluster EXIT
  start_cluster
fi

cd "$ROOT"
# As testpaths, e2e/ is only the default: a file or test named in the arguments replaces it.
in_cluster "$PYTHON" -m pytest -o testpaths=e2e "$@" 9>&-
