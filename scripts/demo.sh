#!/bin/bash
# Plays a dead port and a teardown on a throwaway node, in new network, mount and PID namespaces.
# Lines that start with $ are run as shown; the lines below them are their output.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ $$ != 1 ]; then
	isolate=(unshare --net --mount --pid --fork --mount-proc --kill-child)
	[ "$(id -u)" = 0 ] || isolate=(unshare --map-root-user "${isolate[@]}")
	exec "${isolate[@]}" bash scripts/demo.sh
fi

set_up_node() {
	for folder in /run /var/lib /var/log /opt; do mount -t tmpfs -o mode=755 tmpfs $folder; done
	mkdir -p /opt/cni/bin /run/net.d /run/download
	cp .tools/cni/{bridge,host-local,portmap} /opt/cni/bin
	cp .tools/cni/cnitool bin/* /run/download
	cat >/run/net.d/10-demo.conflist <<-END
		{"cniVersion": "1.1.0", "name": "demo", "plugins": [
		  {"type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.99.0.0/24"}},
		  {"type": "portmap", "capabilities": {"portMappings": true}}
		]}
	END
	ip link set lo up
	ip netns add web
	ip netns add client
	ip link add lan0 up type veth peer eth0 netns client
	ip address add 192.0.2.1/24 dev lan0
	ip -netns client address add 192.0.2.2/24 dev eth0
	ip -netns client link set eth0 up
	ip netns exec web socat TCP-LISTEN:80,fork EXEC:'echo hello from the pod' &
	until ip netns exec web ss -Hltn | grep -q :80; do sleep 0.05; done

	# The runtime has a mount namespace of its own, as a containerised one does.
	unshare --mount sleep infinity &
	runtime_pid=$!
	until [ "$(cat /proc/$runtime_pid/comm)" = sleep ]; do sleep 0.05; done
}

# The commands below call these two.
# shellcheck disable=SC2317
runtime() { nsenter --mount --target $runtime_pid "$@"; }
# shellcheck disable=SC2317
client() { ip netns exec client socat -u "TCP:$1,connect-timeout=3" -; }

knock() { while sleep 0.2; do client 192.0.2.1:8080 >/dev/null 2>&1 || true; done; }

tell() { if [ -t 1 ]; then printf '\n\033[1m%s\033[0m\n' "$1"; else printf '\n%s\n' "$1"; fi; }

# show STATUS COMMAND ends the demo unless the command exits so.
show() {
	local status=0
	echo "\$ $2"
	eval "$2" 2>&1 || status=$?
	[ $status = 0 ] || echo "(exit status $status)"
	[ $status = "$1" ] || { echo "The demo expected exit status $1." >&2 && exit 1; }
}

export PATH=/run/download:/usr/sbin:/sbin:/usr/bin:/bin CNI_PATH=/opt/cni/bin NETCONFPATH=/run/net.d
export CAP_ARGS='{"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]}'
set_up_node
library=$(ldd "$(command -v iptables)" | grep -o '/[^ ]*libxtables[^ ]*')

tell '1. A pod gets host port 8080 from stock portmap, and the port works.'
show 0 'runtime cnitool add demo /run/netns/web >/dev/null'
show 0 'client 192.0.2.1:8080'

tell '2. A firewall rule cuts the port off. explain has the kernel trace a connection, and names the rule.'
show 0 'iptables -A FORWARD -i lan0 -p tcp -j REJECT'
knock &
knocker=$!
show 1 'portmap-shim explain 8080 --wait 60s --conf-dir /run/net.d'
kill $knocker
show 0 'iptables -F FORWARD'

tell "3. iptables breaks in the runtime's mount namespace. Stock's DEL fails, and hides why."
show 0 "runtime mount --bind /dev/null $library"
show 1 'runtime cnitool del demo /run/netns/web 2>&1 | tail -1'
show 0 'iptables -t nat -S CNI-HOSTPORT-DNAT'

tell '4. portmap-shim shows the cause.'
show 1 'runtime portmap-shim doctor --conf-dir /run/net.d | grep -A2 ^error'

tell "5. In stock's place, its DEL succeeds, and the rule is gone."
show 0 'portmap-shim install --conf-dir /run/net.d'
show 0 'runtime cnitool del demo /run/netns/web'
show 0 'iptables -t nat -S CNI-HOSTPORT-DNAT'
show 0 'portmap-shim list'
