package differential

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// step is something that happens to both twins.
type step interface {
	fmt.Stringer
	// take returns false if the step is not possible, as happens once earlier ones are left out.
	take(*run) bool
}

// container has the same ports on each of its networks, as runtimes send them.
type container struct {
	name  string
	ports []testbed.Port
}

func (c container) containerID() string { return fmt.Sprintf("%x", sha256.Sum256([]byte(c.name))) }

// attachmentID names a container's place on a network.
type attachmentID struct {
	container string
	network   int
}

func (id attachmentID) String() string { return fmt.Sprintf("%s on net%d", id.container, id.network) }

// call makes the same call on both twins. Stock may refuse it, and then forwards less.
func (r *run) call(verb testbed.Verb, a *attachment, bare bool) {
	for _, t := range r.twins() {
		pod := &testbed.Pod{ID: a.containerID()}
		options := []testbed.Option{testbed.Config(a.config.members()), testbed.Env("CNI_IFNAME", a.link.Name), testbed.Config(`"prevResult": null`)}
		if !bare {
			pod.Netns = t.pathOf(a.name)
			options = append(options, testbed.Config(`"prevResult": `+a.results[t]))
			for _, port := range a.ports {
				options = append(options, port)
			}
		}
		t.node.Do(func() {
			if t == r.ours {
				r.mustSucceed(r.Call(verb, pod, options...))
			} else if verb != testbed.Check {
				r.Call(verb, pod, append(options, testbed.Stock)...)
			}
		})
	}
}

func (r *run) mustSucceed(reply testbed.Reply) {
	if reply.Exit != 0 {
		r.fail(callFailed, "%s", reply)
	}
}

// attach starts a container, or joins one to another network.
type attach struct {
	container
	network int
	link    wire.Link
}

func (s attach) id() attachmentID { return attachmentID{s.name, s.network} }

func (s attach) clashes(other attach) bool {
	return s.network == other.network && (s.name == other.name || s.link.Host == other.link.Host)
}

func (s attach) String() string {
	text := fmt.Sprintf("ADD %s at", s.id())
	for _, p := range s.link.Addresses() {
		text += " " + p.Addr().String()
		if s.link.Reach(p.Addr()) == wire.DefaultRoute {
			text += " (default route)"
		}
	}
	return fmt.Sprintf("%s, ports %v", text, s.ports)
}

func (s attach) take(r *run) bool {
	if slices.ContainsFunc(r.attachments, func(a *attachment) bool {
		return a.stage == running && a.clashes(s) || a.stage == lost && a.name == s.name
	}) {
		return false
	}
	a := &attachment{attach: s, config: r.networks[s.network], results: map[*twin]string{}}
	for _, t := range r.twins() {
		pod := r.container(t, s.name)
		t.node.Plug(pod, s.link)
		a.results[t] = s.link.Result(pod, a.config.cniVersion)
	}
	r.call(testbed.Add, a, false)
	r.attachments = append(r.attachments, a)
	r.added(a)
	return true
}

// addAgain repeats an ADD.
type addAgain struct{ attachmentID }

func (s addAgain) String() string { return "ADD again " + s.attachmentID.String() }

func (s addAgain) take(r *run) bool {
	a := r.find(s.attachmentID)
	if a == nil || a.stage != running {
		return false
	}
	r.call(testbed.Add, a, false)
	r.added(a)
	return true
}

type check struct{ attachmentID }

func (s check) String() string { return "CHECK " + s.attachmentID.String() }

func (s check) take(r *run) bool {
	a := r.find(s.attachmentID)
	if a == nil || a.stage != running || a.config.cniVersion < "0.4.0" {
		return false
	}
	r.call(testbed.Check, a, false)
	return true
}

// del takes a container off a network. For one that has left, it is a late or a second DEL.
type del struct {
	attachmentID
	// bare leaves out the namespace, the result and the ports.
	bare bool
}

func (s del) String() string { return fmt.Sprintf("DEL %s, bare %v", s.attachmentID, s.bare) }

func (s del) take(r *run) bool {
	a := r.find(s.attachmentID)
	if a == nil {
		return false
	}
	r.call(testbed.Del, a, s.bare)
	if a.stage == running {
		r.unplug(a)
	}
	r.removed(a)
	return true
}

// unplug ends the container with its last link.
func (r *run) unplug(a *attachment) {
	a.stage = lost
	for _, t := range r.twins() {
		t.node.Unplug(a.link)
		if len(r.linksOf(a.name)) == 0 {
			t.stop(a.name)
		}
	}
}

// crash ends a container, and its DELs are lost.
type crash struct{ container string }

func (s crash) String() string { return s.container + " dies with no DEL" }

func (s crash) take(r *run) bool {
	links := r.linksOf(s.container)
	for _, a := range links {
		r.unplug(a)
	}
	return len(links) > 0
}

// gossip has a container send a datagram to a peer on the LAN from one of the
// host ports' numbers, which the node's masquerading keeps.
type gossip struct {
	container string
	port      int
	probe     wire.Probe
}

func (s gossip) String() string {
	return fmt.Sprintf("%s sends from port %d to %s", s.container, s.port, s.probe)
}

func (s gossip) take(r *run) bool {
	a := r.defaultLink(s.container, s.probe.To.Addr())
	if a == nil {
		return false
	}
	s.probe.SourcePort = s.port
	for _, t := range r.twins() {
		r.prober.Serve(t.places[theLAN], theLAN, int(s.probe.To.Port()))
		var outcome wire.Outcome
		t.places[s.container].Do(func() { outcome = r.prober.Send(s.probe, patience) })
		if !outcome.Answered {
			r.fail(bystanderHit, "on the twin %q that datagram %s", t.name, outcome)
		}
		if t == r.ours {
			reply := wire.Probe{Protocol: "udp", To: at(outcome.From, s.port), SourcePort: int(s.probe.To.Port())}
			r.flows = append(r.flows, &flow{begunBy: a, reply: packet{theLAN, reply}})
		}
	}
	return true
}

// repair and gc have no match under stock.
type repair struct{}

func (repair) String() string { return "portmap-shim repair" }

func (repair) take(r *run) bool {
	for _, n := range r.networks {
		r.WriteFile(confDir+"/"+n.name+".conf", `{"type": "portmap-shim", `+n.members()+"}", 0o644)
	}
	r.ours.node.Do(func() { r.mustSucceed(r.Command("repair", "--conf-dir", confDir)) })
	for _, a := range r.those(func(a *attachment) bool { return a.stage == lost }) {
		r.removed(a)
	}
	return true
}

// confDir is where repair learns of each network's dataDir.
const confDir = "/run/net.d"

type gc struct{ network int }

func (s gc) String() string { return fmt.Sprint("GC net", s.network) }

func (s gc) take(r *run) bool {
	var valid []types.GCAttachment // null if there is none, as libcni sends it
	for _, a := range r.those(func(a *attachment) bool { return a.network == s.network }) {
		if a.stage == running {
			valid = append(valid, types.GCAttachment{ContainerID: a.containerID(), IfName: a.link.Name})
		} else {
			r.removed(a)
		}
	}
	list, err := json.Marshal(valid)
	r.Must(err)
	n := r.networks[s.network]
	n.cniVersion = "1.1.0"
	request := fmt.Sprintf(`{"type": "portmap-shim", %s, "cni.dev/valid-attachments": %s}`, n.members(), list)
	r.ours.node.Do(func() { r.mustSucceed(r.Call(testbed.GC, nil, testbed.Stdin(request))) })
	return true
}
