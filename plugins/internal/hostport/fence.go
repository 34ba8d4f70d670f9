package hostport

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// fenceLockWait is for a call whose own time has run out, as a failed DEL's mostly has.
const fenceLockWait = 200 * time.Millisecond

// Fence keeps rules that could not be removed from delivering to a pod's address.
// It follows from the state files, and is worked out anew after each change to them.
type Fence struct {
	Address netip.Addr
	// Stale are dropped, unless the address's present owner has the same among its Wanted.
	Stale, Wanted []Forward
}

// Fencer is the store that can hold fences. Those of one call are of one family.
type Fencer interface {
	HasFence(address netip.Addr) (bool, error)
	Fenced(family xtables.Family) ([]netip.Addr, error)
	// RaiseFences also puts the store's own pods ahead of every other store's rules.
	RaiseFences(ctx context.Context, family xtables.Family, fences []Fence) (FenceChange, error)
	LiftFences(family xtables.Family, addresses []netip.Addr) (FenceChange, error)
}

// FenceChange is the transactions that bring some addresses' fences up to date.
type FenceChange struct {
	Addresses    []netip.Addr
	Transactions []Transaction
}

// StaleRules are rules to one address that should be gone, as a state file keeps them.
type StaleRules struct {
	Address  netip.Addr `json:"address"`
	Mappings Mappings   `json:"mappings"`
}

func staleRulesOf(forwards []Forward) (all []StaleRules) {
	for _, run := range Runs(forwards) {
		i := slices.IndexFunc(all, func(s StaleRules) bool { return s.Address == run.Target.Addr() })
		if i < 0 {
			i, all = len(all), append(all, StaleRules{Address: run.Target.Addr()})
		}
		for step := range run.Count {
			if m := (Mapping{run.Protocol, run.HostIP, run.Number + uint16(step), run.Target.Port() + uint16(step)}); min(m.HostPort, m.ContainerPort) > 0 {
				all[i].Mappings = append(all[i].Mappings, m)
			}
		}
	}
	return all
}

func staleForwardsIn(all []StaleRules) (forwards []Forward) {
	for _, s := range all {
		for _, m := range s.Mappings {
			forwards = append(forwards, Forward{Port: Port{m.Protocol, m.HostPort}, HostIP: m.HostIP, Target: netip.AddrPortFrom(s.Address, m.ContainerPort)})
		}
	}
	return forwards
}

// unwanted returns the forwards that would deliver a packet differently from the wanted ones, or at all.
func unwanted(forwards, wanted []Forward) []Forward {
	index := IndexOf(wanted)
	return slices.DeleteFunc(slices.Clone(forwards), func(f Forward) bool {
		match, ok := index.Match(f.Port, f.HostIP)
		return ok && match.Target == f.Target
	})
}

// wantedFences returns the fences that the addresses need. An attachment that is being added counts without its record.
func (m *Manager) wantedFences(ctx context.Context, addresses []netip.Addr, adding Attachment) map[netip.Addr]Fence {
	stale, wanted := map[netip.Addr][]Forward{}, map[netip.Addr][]Forward{}
	note := func(byAddress map[netip.Addr][]Forward, forwards []Forward) {
		for _, f := range forwards {
			byAddress[f.Target.Addr()] = append(byAddress[f.Target.Addr()], f)
		}
	}
	records := m.RecordsAt(addresses...)
	deleting := map[ID]bool{}
	for _, dir := range m.everyDataDir() {
		for _, file := range dir.Teardowns().At(addresses...) {
			if deleting[file.Key] = true; !file.Value.Node.IsElsewhere() {
				note(stale, m.staleForwards(file.Key, file.Value.Teardown))
			}
		}
	}
	for _, file := range records {
		if !file.Value.Netns.IsElsewhere() {
			note(stale, staleForwardsIn(file.Value.Strays))
		}
	}
	if len(stale) == 0 {
		return nil
	}
	note(wanted, adding.Forwards())
	known := slices.Collect(maps.Keys(deleting))
	for _, file := range records {
		if file.Err != nil {
			continue
		}
		known = append(known, file.Key)
		if file.Key != adding.ID && !deleting[file.Key] && file.Value.Netns.Liveness(m.Host).Life != Dead {
			note(wanted, file.Value.Request.Forwards())
		}
	}
	var unclaimed []Forward
	for address, forwards := range stale {
		if wanted[address] == nil && !adding.has(address) {
			unclaimed = append(unclaimed, forwards...)
		}
	}
	note(wanted, m.unrecordedTwins(ctx, unclaimed, known))
	fences := map[netip.Addr]Fence{}
	for _, address := range addresses {
		if len(stale[address]) > 0 {
			fences[address] = Fence{address, stale[address], IndexOf(stale[address]).Overlapping(wanted[address])}
		}
	}
	return fences
}

// unrecordedTwins returns the forwards in nftables that have a stale one's port and address, and
// none of the known owners. The address's next pod may have lost its record, or never had one.
func (m *Manager) unrecordedTwins(ctx context.Context, stale []Forward, known []ID) (twins []Forward) {
	var ports PortSet
	targets, families := map[netip.Addr]bool{}, map[xtables.Family]bool{}
	for _, f := range stale {
		ports.Add(f.Port)
		targets[f.Target.Addr()], families[xtables.FamilyOf(f.Target.Addr())] = true, true
	}
	for family := range families {
		rules, err := m.backend(Nftables).Read(ctx, family, Query{Ports: &ports})
		if err != nil {
			continue // the fence is in the same store, and reports it
		}
		for _, entry := range rules.Entries() {
			if len(entry.Forwards) > 0 && targets[entry.Forwards[0].Target.Addr()] && !slices.ContainsFunc(known, entry.Owner.MayBe) {
				twins = append(twins, entry.Forwards...)
			}
		}
	}
	return twins
}

func (m *Manager) fencer() (Fencer, error) {
	if fencer, ok := m.backend(Nftables).(Fencer); ok {
		return fencer, nil
	}
	return nil, cause.New(cause.KernelUnsupported, "no store can hold a fence")
}

// isFenced is false if it cannot be known.
func (m *Manager) isFenced(address netip.Addr) bool {
	fencer, err := m.fencer()
	if err != nil {
		return false
	}
	has, _ := fencer.HasFence(address)
	return has
}

// FenceUpdate is a fence that was raised or lifted, or would be.
type FenceUpdate struct {
	Address netip.Addr
	Lifted  bool
	Err     error
}

// updateFences makes the addresses' fences what the state files call for.
func (m *Manager) updateFences(ctx context.Context, addresses []netip.Addr, adding Attachment) ([]FenceUpdate, error) {
	deadline, _ := ctx.Deadline()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), max(time.Until(deadline), fenceLockWait))
	defer cancel()
	// A fence that loses a race is better than none, so a lock that stays held stops nothing.
	if unlock, err := m.State.Lock(ctx, state.FenceLock); err == nil {
		defer unlock()
	}
	return m.planFences(ctx, addresses, adding, func(t Transaction) error { return m.commit(ctx, m.backend(Nftables), t) })
}

func (m *Manager) planFences(ctx context.Context, addresses []netip.Addr, adding Attachment, apply func(Transaction) error) (updates []FenceUpdate, failure error) {
	fencer, err := m.fencer()
	if err != nil {
		return nil, err
	}
	conclude := func(change FenceChange, lifted bool, err error) {
		for _, transaction := range change.Transactions {
			if err == nil && len(change.Addresses) > 0 {
				err = apply(transaction)
			}
		}
		for _, address := range change.Addresses {
			updates = append(updates, FenceUpdate{address, lifted, err})
		}
		failure = errors.Join(failure, err)
	}
	addresses = slices.Compact(slices.SortedFunc(slices.Values(addresses), netip.Addr.Compare))
	wanted := m.wantedFences(ctx, addresses, adding)
	for _, family := range xtables.Families() {
		var raise []Fence
		var lift []netip.Addr
		for _, address := range addresses {
			switch fence, ok := wanted[address]; {
			case xtables.FamilyOf(address) != family:
			case ok:
				raise = append(raise, fence)
			default:
				lift = append(lift, address)
			}
		}
		if raise != nil {
			change, err := fencer.RaiseFences(ctx, family, raise)
			conclude(change, false, err)
		}
		if lift != nil {
			change, err := fencer.LiftFences(family, lift)
			conclude(change, true, err)
		}
	}
	return updates, failure
}

// fenceAfter follows an attempt at a teardown. One that succeeds mostly has no fence to lift.
func (m *Manager) fenceAfter(ctx context.Context, addresses []netip.Addr, failure error) {
	if failure == nil && !slices.ContainsFunc(addresses, m.isFenced) {
		return
	}
	updates, err := m.updateFences(ctx, addresses, Attachment{})
	if err != nil {
		logging.Failure(m.Log, err).Warn("the fence for rules that could not be removed is not up to date")
	} else if len(updates) > 0 {
		m.Log.WithField("addresses", len(updates)).Info("updated the fence for rules that could not be removed")
	}
}

// RepairFences raises the fences that the addresses lack, and lifts those at any address that are not needed.
func (m *Manager) RepairFences(ctx context.Context, addresses []netip.Addr) []FenceUpdate {
	if addresses = append(addresses, m.Fenced()...); len(addresses) == 0 {
		return nil
	}
	updates, _ := m.updateFences(ctx, addresses, Attachment{}) // a store that cannot be read is reported with the inventory
	return updates
}

// OutdatedFences returns what RepairFences would do.
func (m *Manager) OutdatedFences(ctx context.Context, addresses []netip.Addr) []FenceUpdate {
	updates, _ := m.planFences(ctx, append(addresses, m.Fenced()...), Attachment{}, func(Transaction) error { return nil })
	return updates
}

// Fenced returns the addresses that have a fence, as far as that can be read.
func (m *Manager) Fenced() (addresses []netip.Addr) {
	if fencer, err := m.fencer(); err == nil {
		for _, family := range xtables.Families() {
			some, _ := fencer.Fenced(family)
			addresses = append(addresses, some...)
		}
	}
	return addresses
}
