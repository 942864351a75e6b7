#!/usr/bin/env bash
# Start a personal HTCondor pool on loopback. Usage: htcondor-up.sh [STATE_ROOT]
# Clients must source STATE_ROOT/htcondor/env.sh.
# The pool, its clients and its jobs run as an ordinary user, as HTCondor expects: "rigcondor".
# A run's folder is private, so the driver must be that user too: htcondor-python.sh provides that.
set -euo pipefail
source "$(dirname "$0")/common.sh"
DIR=$ROOT/htcondor
PORT=${CONDOR_PORT:-9618}
USER_=rigcondor
PKG=$DIR/pkg
need_loopback_hostname
mkdir -p "$DIR/bin"

# Debian 12 has no HTCondor and conda-forge's has no daemons. So unpack Debian 13's, with its
# own libc, into a private directory. The system's packages and apt sources stay as they are.
if [[ ! -f $PKG/.done ]]; then
    apt_need patchelf
    apt=$DIR/apt
    mkdir -p "$apt"/{lists/partial,cache/archives/partial} "$PKG"
    : >"$apt/status"
    echo "deb $(debian_mirror) trixie main" >"$apt/list"
    private=(-qq -o Dir::Etc::SourceList="$apt/list" -o Dir::Etc::SourceParts=- -o Dir::Cache="$apt/cache"
        -o Dir::State::Lists="$apt/lists" -o Dir::State::status="$apt/status")
    apt-get "${private[@]}" update
    apt-get "${private[@]}" install -y --download-only --no-install-recommends condor >/dev/null
    for deb in "$apt"/cache/archives/{condor_,lib,zlib}*.deb; do dpkg -x "$deb" "$PKG"; done
    libs=$PKG/usr/lib/x86_64-linux-gnu
    for f in "$PKG"/usr/{bin,sbin,libexec/condor}/condor_*; do
        patchelf --print-interpreter "$f" >/dev/null 2>&1 || continue  # a script
        patchelf --set-interpreter "$libs/ld-linux-x86-64.so.2" "$f"
        patchelf --force-rpath --set-rpath "$PKG/usr/lib:$libs" "$f"
    done
    rm -r "$apt"
    touch "$PKG/.done"
fi

id $USER_ >/dev/null 2>&1 || useradd --system --home-dir "$DIR/local" $USER_
install -d -o $USER_ "$DIR"/local{,/log,/spool,/execute,/lock,/run}
cat >"$DIR/condor_config" <<CONF
RELEASE_DIR = $PKG/usr
LIBEXEC = $PKG/usr/libexec/condor
LOCAL_DIR = $DIR/local
LOCK = $DIR/local/lock
RUN = $DIR/local/run
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
# Loopback only, no usage reports, no mail.
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:$PORT
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = False
ENABLE_IPV6 = False
USE_SHARED_PORT = False
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
MAIL = /bin/true
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = $USER_@*
ALLOW_DAEMON = $USER_@* condor@*
ALLOW_NEGOTIATOR = $USER_@* condor@*
ALLOW_ADMINISTRATOR = $USER_@*
# Declare more than the machine has, in one divisible slot.
NUM_CPUS = 32
MEMORY = 131072
use FEATURE : PartitionableSlot
BASE_CGROUP =
FILETRANSFER_PLUGINS =
RUNBENCHMARKS = False
# React in seconds, not minutes.
NEGOTIATOR_INTERVAL = 2
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
SCHEDD_INTERVAL = 2
SCHEDD_MIN_INTERVAL = 1
UPDATE_INTERVAL = 2
PERIODIC_EXPR_INTERVAL = 2
CONF
run=(setpriv --reuid "$USER_" --regid "$USER_" --clear-groups
    env HOME="$DIR/local" CONDOR_CONFIG="$DIR/condor_config")
for tool in submit q rm history status hold release vacate_job version config_val; do
    install /dev/stdin "$DIR/bin/condor_$tool" <<<"#!/bin/sh
export CONDOR_CONFIG=$DIR/condor_config
[ \"\$(id -u)\" = 0 ] || exec $PKG/usr/bin/condor_$tool \"\$@\"
exec ${run[*]} $PKG/usr/bin/condor_$tool \"\$@\""
done
echo "export PATH=$DIR/bin:\$PATH" >"$DIR/env.sh"

alive "$DIR/local/master.pid" condor_master ||
    (cd "$DIR" && setsid -f "${run[@]}" "$PKG/usr/sbin/condor_master" -f -pidfile "$DIR/local/master.pid" \
        </dev/null >"$DIR/master.out" 2>&1)
pool_ready() { [[ -n $("$DIR/bin/condor_status" -af Name) ]] && "$DIR/bin/condor_q"; }
wait_for 90 pool_ready
echo "HTCondor is up: source $DIR/env.sh"
