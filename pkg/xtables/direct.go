package xtables

import (
	"context"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
)

// Direct is Find for a caller that lets another program run iptables. It returns the file to which that program's
// commands, under their plain names, may be linked. It returns no file if they need Run, because the
// binary is in another mount namespace, is not iptables' own, or would wait for the lock now.
func (f *Finder) Direct(ctx context.Context, mode Mode, family Family) (file string, err error) {
	c, err := f.find(ctx, mode, family)
	if err != nil || c.Namespace != mountns.Here() {
		return "", err
	}
	if mode == Legacy {
		release, free := tryLock(c.Binary) // InspectLock reads /proc/locks, which takes 10 ms
		if !free {
			return "", nil
		}
		release()
	}
	return c.multiCall, nil
}
