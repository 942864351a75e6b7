#!/usr/bin/env bash
# Start an sshd on loopback that accepts one throwaway key. Usage: ssh-up.sh [STATE_ROOT]
# Connect with "ssh -F STATE_ROOT/ssh/config 127.0.0.1". Nothing in ~/.ssh is read or written.
set -euo pipefail
source "$(dirname "$0")/common.sh"
DIR=$ROOT/ssh
PORT=${SSH_PORT:-2222}
apt_need openssh-server openssh-client
mkdir -p "$DIR" /run/sshd
for key in host_key client_key; do [[ -f $DIR/$key ]] || ssh-keygen -q -t ed25519 -N '' -f "$DIR/$key"; done
echo "[127.0.0.1]:$PORT $(<"$DIR/host_key.pub")" >"$DIR/known_hosts"
printf '%s\n' "Port $PORT" "IdentityFile $DIR/client_key" 'IdentitiesOnly yes' 'IdentityAgent none' \
    "UserKnownHostsFile $DIR/known_hosts" >"$DIR/config"
# StrictModes would refuse a key file below /tmp or /var/tmp.
printf '%s\n' "ListenAddress 127.0.0.1:$PORT" "HostKey $DIR/host_key" "PidFile $DIR/pid" 'StrictModes no' \
    "AuthorizedKeysFile $DIR/client_key.pub" 'AuthenticationMethods publickey' 'UsePAM no' >"$DIR/sshd_config"
alive "$DIR/pid" sshd || /usr/sbin/sshd -f "$DIR/sshd_config" -E "$DIR/log"
wait_for 20 ssh -n -F "$DIR/config" -o BatchMode=yes 127.0.0.1 true
echo "export TEST_SSH_CONFIG=$DIR/config" >"$DIR/env.sh"
echo "sshd is up: ssh -F $DIR/config 127.0.0.1"
