#!/usr/bin/env bash
# Installs whichever of the named Debian packages are missing.
set -euo pipefail
[[ $(dpkg-query --show --showformat='${db:Status-Status}\n' "$@" 2> /dev/null | grep -cx installed) == "$#" ]] && exit
if [[ $EUID == 0 ]]; then as_root=(env); else as_root=(sudo); fi
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" > /dev/null
