// Package core holds the stories that must pass on every kernel, release of
// iptables and architecture. They are few, because most systems are emulated.
package core
