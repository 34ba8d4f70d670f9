package proc

import "golang.org/x/sys/unix"

// HasCapability reports whether a capability, such as unix.CAP_NET_RAW, is in effect.
func HasCapability(number int) bool {
	var sets [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) != nil {
		return true // the work itself will tell
	}
	return sets[number/32].Effective&(1<<(number%32)) != 0
}
