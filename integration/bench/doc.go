// Package bench times portmap-shim against stock portmap, in turns on one node,
// and checks the kernel's rules after every timed call.
//
// BENCH names the rows to run, with commas between them, or is "all". Without it
// every row runs once at a tiny size, which tests the checks and prints no time.
// scripts/bench.sh prints the table.
package bench
