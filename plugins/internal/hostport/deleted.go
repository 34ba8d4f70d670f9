package hostport

import (
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// A runtime keeps an attachment in libcni's cache until the DEL of every plugin has
// succeeded. Until then, a note keeps repair from taking the cached ADD for a running pod.

// deleted holds the time of the cache's file. A later ADD writes that file anew.
func (m *Manager) deleted() state.Folder[time.Time] { return state.In[time.Time](m.State, "deleted") }

// NoteDeleted notes a DEL if the runtime has the attachment cached, and drops the notes that are no longer needed.
func (m *Manager) NoteDeleted(id ID, cachedAt func(ID) (written time.Time, ok bool)) {
	if written, ok := cachedAt(id); ok {
		for _, note := range m.deleted().List(func(other ID) bool { _, ok := cachedAt(other); return !ok }) {
			m.deleted().Discard(note)
		}
		_ = m.deleted().Put(id, written) // it logs
	}
}

// WasDeleted reports whether a DEL has come since the runtime cached the attachment's ADD.
func (m *Manager) WasDeleted(id ID, cachedAt time.Time) bool {
	note := m.deleted().Get(id)
	return note != nil && note.Value.Equal(cachedAt)
}
