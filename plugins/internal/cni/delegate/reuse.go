package delegate

import (
	"net/netip"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// addTimes returns the times of the attachment's ADDs, as far as the wrapper,
// portmap-shim and the runtime have a trace of them.
func (m Manager) addTimes(key state.Key) (times []time.Time) {
	id := idOf(key)
	for _, file := range m.records().Of(id.Container) {
		if file.Err == nil && idOf(file.Key).Overlaps(id) {
			times = append(times, file.Value.Time)
		}
	}
	for _, file := range m.Ports.State.Records().Overlapping(id) {
		if file.Err == nil {
			times = append(times, file.Value.Time)
		}
	}
	if cached := netconf.CachedAt(m.Node.Host, id); !cached.IsZero() {
		times = append(times, cached.UTC())
	}
	return times
}

// addedAgain looks for an ADD that the DEL did not know of. Which time is later
// says nothing, because the clock may have been set back.
func (m Manager) addedAgain(key state.Key, t *Teardown) bool {
	return slices.ContainsFunc(m.addTimes(key), func(added time.Time) bool {
		if t.Known == nil {
			return added.After(t.Time)
		}
		return !slices.ContainsFunc(t.Known, added.Equal)
	})
}

// addressReused reports whether another attachment has one of the teardown's
// addresses. A running pod counts whatever its time.
func (m Manager) addressReused(key state.Key, t *Teardown) (reused bool) {
	note := func(other state.Key, added time.Time, runs bool) {
		reused = reused || !idOf(other).Overlaps(idOf(key)) && (runs || added.After(t.Time))
	}
	runs := func(id pod.Identity) bool { return id.Liveness(m.Node.Host).Life == pod.Alive }
	for _, file := range m.records().At(t.Addresses...) {
		note(file.Key, file.Value.Time, runs(file.Value.Netns))
	}
	for _, file := range m.Ports.State.Records().At(t.Addresses...) {
		note(file.Key, file.Value.Time, runs(file.Value.Netns))
	}
	for _, cached := range netconf.ReadCache(m.Node.Host) {
		if slices.ContainsFunc(cached.Addresses, func(p netip.Prefix) bool { return slices.Contains(t.Addresses, p.Addr()) }) {
			note(cached.ID(), cached.Added, cached.HasNetns)
		}
	}
	return reused
}
