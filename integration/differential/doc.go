// Package differential runs random sequences of calls on twin nodes, one under
// stock portmap and one under portmap-shim, and sends real packets after every
// step. Whatever works under stock must work under portmap-shim, unless a newer
// pod or another of the container's networks has the better right to the port,
// and nothing may reach a pod that did not ask for it.
//
// DIFFERENTIAL_RUNS sets the number of sequences in each store, and
// DIFFERENTIAL_SEED the first one's seed. A sequence that fails is cut down to
// the steps and keys that it needs, and printed.
package differential
