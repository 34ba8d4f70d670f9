// Package bench times portmap-shim against stock portmap, in turns on one node,
// and checks the kernel's rules after every timed call.
//
// BENCH names the rows to run, with commas between them, or is "all". A row can
// name one store, as in "many-pods:nftables". Without BENCH every row runs once
// at a tiny size, which tests the checks and prints no time.
// scripts/bench.sh prints the table.
package bench
