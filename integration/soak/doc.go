// Package soak runs random calls and faults against the real binaries and the
// real kernel. After every step it compares the kernel with a model: its listing
// says which rules there are, and real packets say who gets each port.
//
// While a fault is in force the model may accept several answers, but only for a
// limited share of the packets. Once the faults are lifted there is no exception:
// one repair leaves an empty plan, no stale rule, and every port at its winner.
//
// SOAK_STEPS sets the number of steps in each store, and SOAK_SEED the seed. A
// seed fixes the calls and the faults, but not how the calls of one step
// interleave, so a race may need several runs to show again.
package soak
