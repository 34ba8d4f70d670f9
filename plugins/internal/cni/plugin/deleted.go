package plugin

import (
	"os"
	"path/filepath"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// NoteDeleted keeps repair from restoring the pod out of libcni's cache, where it
// stays until the DEL of every plugin in the chain has succeeded.
func (c *Call) NoteDeleted() {
	c.Ports.NoteDeleted(c.ID, func(id hostport.ID) (written time.Time, ok bool) {
		_ = c.Node.Host.Do(func() error { // a host that cannot be entered has no cache to restore from
			info, err := os.Stat(filepath.Join(netconf.CacheDir, id.Network+"-"+id.Container+"-"+id.Interface))
			if ok = err == nil; ok {
				written = info.ModTime()
			}
			return nil
		})
		return written, ok
	})
}
