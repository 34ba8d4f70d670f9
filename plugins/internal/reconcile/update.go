package reconcile

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// saveAhead writes the pods' records before their rules, so that a call that is killed leaves those an owner, an age
// and a store. The rules of a pod from the cache are ours from now on.
func (s *syncer) saveAhead(ctx context.Context, due []Task) {
	for _, task := range due {
		d := task.Of
		if task.Kind != Restore || ctx.Err() != nil { // an ADD is a Restore too
			continue
		}
		if d.Moved != nil {
			logging.Failure(s.Log.WithFields(d.ID.Fields()), d.Moved).Warn("iptables cannot serve the pod, so the rules go to nftables")
		}
		isUnsaved := d.Record == s.Record || d.Record.FromCache // the intent's, or the cache's: save puts a copy in its place
		if isUnsaved || d.Store != d.Record.Store {
			err := s.save(d, *d.Record)
			s.isUnrecorded = s.isUnrecorded || d.Adding && err != nil
		}
	}
}

// save writes a record with what was decided. It logs a failure.
func (s *syncer) save(d *Decision, record state.Record) error {
	record.Store, record.Age, record.FromCache = d.Store, d.Age, false
	s.saved[d.ID] = &record
	return s.State.Records().Put(d.ID, record)
}

// updateFiles makes the files say what the last plan has read back, for the containers whose locks are held.
func (s *syncer) updateFiles() {
	for _, d := range s.with(Ensure) {
		record, before := *d.Record, s.before[d.key()].Record
		// Each of a container's records has its age, which then outlasts the network that it came from.
		isOutdated := record.Outcome == state.Adding || d.Rank != cmp.Or(record.Rank, record.Joined)
		switch {
		case d.WriteErr != nil && record.Store != before.Store && !before.FromCache:
			_ = s.State.Records().Put(d.ID, *before) // the move has failed
		case d.WriteErr == nil && isOutdated && s.holds(d) && !d.Busy:
			record.Outcome, record.Uptime = state.Added, pod.Uptime()
			_ = s.save(d, record)
		}
	}

	// A DEL for all of a container's interfaces is finished when each of them is.
	outcomes := map[hostport.ID]error{}
	pending := map[hostport.ID]*state.PendingTeardown{}
	for _, task := range s.Tasks {
		d, err := task.Of, task.Err
		if task.Kind != TearDown || d.checkHere() != nil {
			continue
		}
		if d.Pending == nil && (d.Record == nil || d.Record.Netns.Liveness(s.Node.Host).Life != pod.Dead) {
			s.NoteDeleted(d.Pod.ID)
		}
		if err == nil && !d.isOrphan() {
			s.State.Records().Delete(d.ID)
		}
		if file := s.teardownFor(d, err); file != nil {
			pending[file.Key] = cmp.Or(pending[file.Key], file)
			outcomes[file.Key] = joinCauses(outcomes[file.Key], err)
			d.addTargets(&pending[file.Key].Value.Teardown)
		}
	}
	for id, file := range pending {
		if s.Teardown != nil && id == s.Teardown.Key {
			s.DelErr = s.State.Teardowns().Conclude(file, outcomes[id])
		} else {
			s.State.Teardowns().ConcludeRetry(file, outcomes[id])
		}
	}
}

// teardownFor stands in for the DEL that never came if a removal has failed, so that later calls finish it.
func (s *syncer) teardownFor(d *Decision, failure error) *state.PendingTeardown {
	if d.Pending != nil || failure == nil || len(d.Installed) == 0 || !d.Installed[0].Owner.MayBe(d.ID) || d.ID.Network == "" {
		return d.Pending
	}
	// With no mappings it spares rules that stock has since written for the container at another address.
	request := hostport.Attachment{ID: d.ID, Pod: d.Pod.Name, PodUID: d.Pod.UID}
	if d.Record != nil {
		request.Addresses = d.Record.Request.Addresses
	}
	return s.enqueue(request)
}

func (d *Decision) addTargets(teardown *state.Teardown) {
	var targets []netip.Addr
	for _, dnat := range d.DNATRules() {
		targets = append(targets, dnat.Target.Addr())
	}
	for _, address := range append(slices.Compact(targets), d.Pod.Addresses...) {
		if !slices.Contains(teardown.Addresses(), address) {
			teardown.Targets = append(teardown.Targets, address)
		}
	}
}

// checkHere returns an error if the attachment's rules are in another network namespace, where they cannot be seen.
func (d *Decision) checkHere() error {
	switch {
	case d.Pending != nil:
		return d.Pending.Value.CheckHere()
	case d.Record != nil && d.Record.Netns.IsElsewhere():
		return cause.New(cause.StaleState, "its ADD ran in another network namespace than this command").WithRemedy("run it in the node's network namespace")
	}
	return nil
}
