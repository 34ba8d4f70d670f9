package install

import (
	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// Kind is what an action does.
type Kind string

// The kinds. The last three change nothing.
const (
	// Copy puts one of our binaries in place.
	Copy Kind = "copy"
	// Edit takes our plugins out of a conflist.
	Edit Kind = "edit"
	// Save keeps a plugin aside, and Restore gives it its name back.
	Save    Kind = "save"
	Restore Kind = "restore"
	Remove  Kind = "remove"
	// Keep names a file that stays as it is, and says why.
	Keep Kind = "keep"
	// Strand names a pod's mappings that stock portmap could not remove.
	Strand Kind = "strand"
	// Note is anything else that the operator should know.
	Note Kind = "note"
)

// Action is one thing that was done or tried; in a dry run, one that would be.
type Action struct {
	Kind Kind   `json:"action"`
	Path string `json:"path,omitempty"`
	// Owner is set for Strand.
	*inventory.Owner
	Detail string `json:"detail,omitempty"`
	// Diff is set for Edit, in the unified format.
	Diff string `json:"diff,omitempty"`
	// Failure is why the action was not done.
	Failure *cause.Error `json:"error,omitempty"`
}
