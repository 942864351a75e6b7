#!/usr/bin/env bash
# Install what tests/networks.py needs to make hosts out of namespaces. It starts nothing.
set -euo pipefail
source "$(dirname "$0")/common.sh"
apt_need iproute2 nftables openssh-server openssh-client util-linux
