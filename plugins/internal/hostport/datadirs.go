package hostport

import (
	"net/netip"

	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// A conflist's dataDir can change between an attachment's calls. The latest call
// counts, whichever data folder holds what the earlier ones left.

// everyDataDir returns a manager for each of the node's data folders, this one first.
func (m *Manager) everyDataDir() []*Manager {
	all := []*Manager{m}
	for _, dir := range m.State.Others() {
		other := *m
		other.State = dir
		all = append(all, &other)
	}
	return all
}

// RecordsOf returns the attachment's records in every data folder.
func (m *Manager) RecordsOf(id ID) (files []*state.File[Record]) {
	for _, dir := range m.everyDataDir() {
		files = append(files, dir.records().Overlapping(id)...)
	}
	return files
}

// RecordsAt returns the records in every data folder that have one of the addresses.
func (m *Manager) RecordsAt(addresses ...netip.Addr) (files []*state.File[Record]) {
	for _, dir := range m.everyDataDir() {
		files = append(files, dir.records().At(addresses...)...)
	}
	return files
}

func (m *Manager) forget(id ID) {
	if id.Interface != "" {
		m.records().Delete(id)
		return
	}
	for _, file := range m.records().Overlapping(id) {
		m.records().Delete(file.Key)
	}
}

// cancelEarlierDels cancels the DELs that came before an ADD, and drops what other data folders have of the attachment.
func (m *Manager) cancelEarlierDels(id ID, earlierDels []*PendingTeardown) {
	m.Teardowns().Cancel(earlierDels)
	for _, other := range m.everyDataDir()[1:] {
		other.forget(id)
		other.Teardowns().Cancel(other.Teardowns().Overlapping(id))
	}
}
