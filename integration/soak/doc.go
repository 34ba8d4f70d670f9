// Package soak runs random calls and faults against the real binaries and the
// real kernel, and compares the kernel with a model after every step, by its
// rules and by real packets.
//
// SOAK_STEPS sets the number of steps in each store, and SOAK_SEED the seed. A
// seed fixes the calls and the faults, but not how the calls of one step
// interleave, so a race may need several runs to show again.
package soak
