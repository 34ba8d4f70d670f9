package differential

import (
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// step is something that happens to both twins.
type step interface {
	fmt.Stringer
	// take returns false if the step is not possible, as happens once earlier ones are left out.
	take(*run) bool
}

// attachmentID names a container's place on a network.
type attachmentID struct {
	container string
	network   int
}

func (id attachmentID) String() string { return fmt.Sprintf("%s on net%d", id.container, id.network) }

func idOf(a sim.Attachment) attachmentID { return attachmentID{a.Container, networkOf(a)} }

// call makes the same call on both twins. Stock may refuse it, and then forwards less.
func (r *run) call(verb testbed.Verb, a *attachment, bare bool) {
	request := sim.Request{Verb: verb, Attachment: a.Attachment, Bare: bare}
	r.mustSucceed(r.ours.Start(request).Wait())
	request.Stock = true
	r.stock.Start(request).Wait()
}

func (r *run) mustSucceed(reply testbed.Reply) {
	if reply.Exit != 0 {
		r.fail(callFailed, "%s", reply)
	}
}

// attach starts a container, or joins one to another network with the same ports, as runtimes do.
// Its Network is empty, because a scenario's keys may still be left out.
type attach struct{ sim.Attachment }

// clash reports whether two attachments cannot run at once.
func clash(a, b sim.Attachment) bool {
	return a.Link.Bridge == b.Link.Bridge && (a.Container == b.Container || a.Link.Host == b.Link.Host)
}

func (s attach) String() string {
	text := fmt.Sprintf("ADD %s at", idOf(s.Attachment))
	for _, p := range s.Link.Addresses() {
		text += " " + p.Addr().String()
		if s.Link.Reach(p.Addr()) == wire.DefaultRoute {
			text += " (default route)"
		}
	}
	return fmt.Sprintf("%s, ports %v", text, s.Ports)
}

func (s attach) take(r *run) bool {
	if slices.ContainsFunc(r.attachments, func(a *attachment) bool {
		return a.stage == running && clash(a.Attachment, s.Attachment) || a.stage == lost && a.Container == s.Container
	}) {
		return false
	}
	a := &attachment{Attachment: s.Attachment, config: r.networks[networkOf(s.Attachment)]}
	a.Network = a.config.request()
	for _, t := range r.twins() {
		t.Plug(a.Attachment)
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
	reply := r.ours.Start(sim.Request{Verb: testbed.Check, Attachment: a.Attachment}).Wait()
	switch ahead := r.aheadOf(a); {
	case len(ahead) == 0:
		r.mustSucceed(reply)
	case reply.Exit == 0 && slices.ContainsFunc(ahead, func(other *attachment) bool { return other.stage == running }):
		r.fail(shadowUnseen, "%s", reply)
	}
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
		t.Unplug(a.Attachment)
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
		r.prober.Serve(t.LAN, sim.TheLAN, int(s.probe.To.Port()))
		outcome := t.Send(sim.Packet{From: s.container, Probe: s.probe}, patience)
		if !outcome.Answered {
			r.fail(bystanderHit, "on the twin %q that datagram %s", t.name, outcome)
		}
		if t == r.ours {
			reply := wire.Probe{Protocol: "udp", To: at(outcome.From, s.port), SourcePort: int(s.probe.To.Port())}
			r.flows = append(r.flows, &flow{begunBy: a, reply: sim.Packet{From: sim.TheLAN, Probe: reply}})
		}
	}
	return true
}

// repair and gc have no match under stock.
type repair struct{}

func (repair) String() string { return "portmap-shim repair" }

func (repair) take(r *run) bool {
	for _, n := range r.networks {
		r.WriteFile(confDir+"/"+n.name+".conf", `{"type": "portmap-shim", `+n.request().Members()+"}", 0o644)
	}
	r.mustSucceed(r.ours.StartCommand("repair", "--conf-dir", confDir).Wait())
	if plan := r.ours.Plan("--conf-dir", confDir); len(plan) > 0 {
		r.fail(planLeft, "%+v", plan)
	}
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
	var valid []sim.Attachment
	for _, a := range r.those(func(a *attachment) bool { return networkOf(a.Attachment) == s.network }) {
		if a.stage == running {
			valid = append(valid, a.Attachment)
		} else {
			r.removed(a)
		}
	}
	r.mustSucceed(r.ours.StartGC(r.networks[s.network].request(), valid).Wait())
	return true
}
