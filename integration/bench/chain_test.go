package bench

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/containernetworking/cni/libcni"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const netavarkPath = "/usr/lib/podman/netavark"

// network gives a pod its interface, its masquerading and its host ports, or takes them away.
type network func(verb testbed.Verb, pod *testbed.Pod, ports []testbed.Port)

// wholeChain times all of a pod's networking: under the reference plugins, under those after `install`, and under netavark.
func wholeChain(b *bench) {
	b.DeployStock()
	b.Command("install", "--conf-dir", testbed.DeployedConfDir, "--bin-dir", testbed.DeployedBinDir).OK()
	networks := map[string]network{"stock": b.chain(96, testbed.PeerDir), "netavark": b.netavark(97), "ours": b.chain(98, testbed.DeployedBinDir)}
	for name, network := range networks {
		network(testbed.Add, b.BarePod("resident-"+name), nil) // so that no timed call makes or removes the bridge
	}

	for _, count := range []int{1, b.size(100, 2)} {
		var ports []testbed.Port
		for i := range count {
			ports = append(ports, testbed.Map(8000+2*i, 80)) // podman would give netavark consecutive ones as a range
		}
		times := samples{}
		for round := range b.size(max(3, 21/count), 1) {
			for name, network := range networks {
				b.timePod(times, name, network, b.BarePod(fmt.Sprint(name, count, "-", round)), ports)
			}
		}
		for _, verb := range verbs {
			for _, peer := range []string{"stock", "netavark"} {
				b.versus(fmt.Sprintf("the whole chain with %d port(s), %s", count, verb), times.median("ours", verb), peer, times.median(peer, verb))
			}
		}
	}
}

// timePod judges each verb by a packet to the last port.
func (b *bench) timePod(times samples, name string, network network, pod *testbed.Pod, ports []testbed.Port) {
	defer pod.Kill()
	pod.Serve("", 80, name)
	for _, verb := range verbs {
		time.Sleep(rest)
		began, key := time.Now(), [2]string{name, string(verb)}
		network(verb, pod, ports)
		times[key] = append(times[key], time.Since(began))
		b.Client.Expect(testbed.TCP(ports[len(ports)-1].Host), map[testbed.Verb]string{testbed.Add: name, testbed.Del: testbed.Nobody}[verb])
	}
}

// chain runs bridge, firewall and portmap through libcni, as a runtime does, on 10.SUBNET.0.0/24.
func (b *bench) chain(subnet int, binDir string) network {
	list, err := libcni.NetworkConfFromBytes(fmt.Appendf(nil, `{"cniVersion": "1.0.0", "name": "net%[1]d", "plugins": [
		{"type": "bridge", "bridge": "cni%[1]d", "isDefaultGateway": true, "ipMasq": true, "ipam": {"type": "host-local", "subnet": "10.%[1]d.0.0/24"}},
		{"type": "firewall"},
		{"type": "portmap", "capabilities": {"portMappings": true}}]}`, subnet))
	b.Must(err)
	runtime := libcni.NewCNIConfig([]string{binDir}, nil)
	return func(verb testbed.Verb, pod *testbed.Pod, ports []testbed.Port) {
		conf := &libcni.RuntimeConf{ContainerID: pod.ID, NetNS: pod.Netns, IfName: "eth0", CapabilityArgs: map[string]any{"portMappings": ports}}
		if verb == testbed.Del {
			b.Must(runtime.DelNetworkList(b.Context(), list, conf))
			return
		}
		_, err := runtime.AddNetworkList(b.Context(), list, conf)
		b.Must(err)
	}
}

// netavark is called as podman calls it, which has already chosen the address.
func (b *bench) netavark(subnet int) network {
	hosts := map[string]int{}
	return func(verb testbed.Verb, pod *testbed.Pod, ports []testbed.Port) {
		if hosts[pod.ID] == 0 {
			hosts[pod.ID] = 2 + len(hosts)
		}
		mappings := []json.RawMessage{}
		for _, port := range ports {
			mappings = append(mappings, fmt.Appendf(nil, `{"host_ip": "", "host_port": %d, "container_port": %d, "range": 1, "protocol": "tcp"}`, port.Host, port.Container))
		}
		list, err := json.Marshal(mappings)
		b.Must(err)
		request := fmt.Sprintf(`{"container_id": %[1]q, "container_name": %[1]q, "port_mappings": %[2]s,
			"networks": {"net": {"interface_name": "eth0", "static_ips": ["10.%[3]d.0.%[4]d"]}},
			"network_info": {"net": {"name": "net", "id": "net", "driver": "bridge", "network_interface": "podman%[3]d", "ipv6_enabled": false,
				"internal": false, "dns_enabled": false, "subnets": [{"subnet": "10.%[3]d.0.0/24", "gateway": "10.%[3]d.0.1"}]}}}`,
			pod.ID, list, subnet, hosts[pod.ID])
		command := map[testbed.Verb]string{testbed.Add: "setup", testbed.Del: "teardown"}[verb]
		b.Exec([]string{netavarkPath, "--config", "/run/netavark", command, pod.Netns}, testbed.Stdin(request), testbed.Env("NETAVARK_FW", "iptables")).OK()
	}
}
