#!/usr/bin/env bash
# From the build folder: two hosts as network namespaces, joined by two cables, over tcp.
set -euo pipefail

# mpirun calls this script as its ssh, with a host and a command.
if [[ ${1:-} == --enter ]]; then
	# shellcheck disable=SC2016
	exec nsenter --net="$TEST_HOSTS/${2#host}" unshare --uts sh -c 'hostname "$0" && eval "$1"' "$2" "${*:3}"
fi
if [[ ${1:-} != --inside ]]; then
	((EUID == 0)) || as_root=--map-root-user
	if ! unshare ${as_root:+"$as_root"} --net --mount ip link add one type veth peer name two 2>/dev/null; then
		echo "SKIP two hosts: this user cannot make network namespaces"
		exit
	fi
	exec unshare ${as_root:+"$as_root"} --net --mount "$0" --inside
fi

TEST_HOSTS=$(mktemp -d)
export TEST_HOSTS TEST_PROVIDER=tcp
trap 'umount "$TEST_HOSTS"/[01]; rm -rf "$TEST_HOSTS"' EXIT
trap 'echo "hosts.sh: line $LINENO failed" >&2; cat "$TEST_HOSTS"/{out,error} >&2' ERR

on() {
	"$0" --enter "host$1" "${@:2}"
}

for host in 0 1; do
	touch "$TEST_HOSTS/$host"
	unshare --net="$TEST_HOSTS/$host" ip link set lo up
done
for cable in 0 1; do
	ip link add cable$cable netns "$TEST_HOSTS/0" type veth peer name cable$cable netns "$TEST_HOSTS/1"
	for host in 0 1; do
		on $host "ip address add 10.0.$cable.$((host + 1))/24 dev cable$cable"
		on $host "ip link set cable$cable up"
	done
done
# This one leads nowhere.
for host in 0 1; do
	on $host "ip link add stub type veth peer name stubend && ip link set stubend up"
	on $host "ip address add 10.0.9.$((host + 1))/24 dev stub && ip link set stub up"
done
# The kernel takes up to a second to report a carrier, and libfabric lists no interface without.
for _ in {1..50}; do
	{ on 0 ip link && on 1 ip link; } | grep -E ': (cable|stub).* state [^U]' >/dev/null || break
	sleep 0.1
done

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 \
	OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=cable0 OMPI_MCA_oob_tcp_if_include=cable0 \
	PRTE_MCA_prte_if_include=cable0
agent="$(realpath "$0") --enter"
mpirun=(nsenter --net="$TEST_HOSTS/0" mpirun --mca plm_rsh_agent "$agent" --bind-to none
	--host 'localhost,host1' -n 2)
selftest() {
	"${mpirun[@]}" ./ferry_info --selftest --cpu >"$TEST_HOSTS/out" 2>"$TEST_HOSTS/error"
}

# shellcheck source=test/providers/suites.sh
source "$(dirname "$0")/suites.sh"
launcher=("${mpirun[@]}")
FERRY_SOCKET_IFNAME=cable0 protocol immediate ${TEST_LONG:+message}

# Unasked, tcp comes with one warning. Named interfaces are striped.
FERRY_SOCKET_IFNAME=cable selftest
grep -q '^PASS  host RMA .* on 2 machines; rank 0 uses cable[01],cable[01]$' "$TEST_HOSTS/out"
[[ $(grep -c 'WARN using tcp between nodes' "$TEST_HOSTS/error") == 1 ]]

# An interface that leads nowhere fails in 5 s, and names the cure.
FERRY_PROVIDER=tcp FERRY_SOCKET_IFNAME='=stub' FERRY_TIMEOUT_MS=1500 selftest && exit 1
grep -q '^FAIL  host RMA .*heard nothing from rank 1 on stub.*FERRY_SOCKET_IFNAME' "$TEST_HOSTS/out"
grep -q WARN "$TEST_HOSTS/error" && exit 1
echo "Two hosts passed."
