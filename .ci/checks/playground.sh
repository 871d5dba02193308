#!/usr/bin/env bash
# The playground, /docs and CORS in headless Chromium, also behind nginx.
# Arguments go to pytest; with --install it only installs.
set -euo pipefail
cd "$(dirname "$0")/../.."
source .ci/provide.sh

provide_debian chromium fonts-dejavu-core
provide_env playground playwright
# Only unpacked, since installing the package would start a system service.
export NGINX=$ENVS/.venv-playground/nginx/usr/sbin/nginx
[[ -x $NGINX ]] || (cd "$ENVS/.venv-playground" && flock "$ENVS" apt-get update -qq && apt-get download -qq nginx &&
  dpkg-deb --extract nginx_*.deb nginx)
[[ ${1:-} == --install ]] && exit

"$ENVS/.venv-playground/bin/python" -m pytest tests/playground/test_{browser,controls,features,backtracking,layout,defaults,report_page,proxy}.py "$@"
