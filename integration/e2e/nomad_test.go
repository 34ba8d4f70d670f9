//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// nomadConfig keeps Nomad from looking for a cloud's metadata, Consul, Docker or a newer release.
const nomadConfig = `
data_dir = "/var/lib/nomad"
bind_addr = "127.0.0.1"
disable_update_check = true
advertise {
  http = "127.0.0.1"
  rpc = "127.0.0.1"
  serf = "127.0.0.1"
}
consul {
  auto_advertise = false
  client_auto_join = false
  server_auto_join = false
}
server {
  enabled = true
  bootstrap_expect = 1
}
client {
  enabled = true
  network_interface = "lan0"
  cpu_total_compute = 2000
  bridge_network_subnet = "10.89.0.0/24"
  options = {
    "driver.allowlist" = "raw_exec"
    "fingerprint.allowlist" = "arch,bridge,cgroup,cni,cpu,host,memory,network,nomad,plugins_cni,signal,storage"
  }
}
plugin "raw_exec" {
  config { enabled = true }
}
`

const nomadJob = `job %q {
  group "group" {
    network {
      mode = "bridge"
      port "web" {
        static = %d
        to = 80
      }
    }
    task "task" {
      driver = "raw_exec"
      config {
        command = "` + runtimesDir + `/responder"
        args = [%[1]q, "80", "1"]
      }
    }
  }
}
`

// Nomad has no conflist. It builds a chain of loopback, bridge, firewall and portmap in memory.
func TestNomadWithBrokenIptablesIsProtectedByAPlainInstall(t *testing.T) {
	inBothModes(t, stock, func(h host) {
		h.Sh("rm " + conflistFile)
		h.WriteFile("/etc/nomad.d/nomad.hcl", nomadConfig, 0o644)
		h.install()
		// Nomad runs iptables itself too, so only the plugins that it starts get a broken one.
		h.WriteFile(firstOnPath+"/iptables", `#!/bin/sh
			[ -e /run/broken ] && [ -n "$CNI_COMMAND" ] && exit 127
			exec /usr/sbin/iptables "$@"`, 0o755)
		env := h.unpacked("nomad")
		h.startDaemon("nomad", env, "nomad", "agent", "-config", "/etc/nomad.d")
		nomad := func(stdin string, words ...string) testbed.Reply {
			return h.Exec(append([]string{"nomad"}, words...), within(env), testbed.Stdin(stdin))
		}
		h.await("Nomad's node", func() bool { return strings.Contains(nomad("", "node", "status").Stdout, "ready") })
		run := func(name string, hostPort int) {
			nomad(fmt.Sprintf(nomadJob, name, hostPort), "job", "run", "-detach", "-").OK()
			h.awaitAnswer(testbed.TCP(hostPort), name+":80")
		}
		agent := h.StartAgent("--install").AwaitReady()
		testbed.Equal(h.Node, "installed", agent.Metric("installed"), 1)
		agent.Stop().OK()

		run("before", 8080)
		h.Sh("touch /run/broken")
		run("after", 8081)
		h.Contains(h.Rules(h.Store), "portmap-shim net=nomad", "CNI-FORWARD -s 10.89.0.3")
		const listLeases = "ls /var/run/cni/nomad"
		h.Contains(h.Sh(listLeases), "10.89.0.2", "10.89.0.3")
		for _, name := range []string{"before", "after"} {
			nomad("", "job", "stop", "-detach", name).OK()
		}
		h.await("the teardowns", func() bool {
			return !podAddress.MatchString(h.Rules() + h.Sh(listLeases))
		})
	})
}
