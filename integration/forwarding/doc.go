// Package forwarding tests the rules from outside: the built plugin writes to a
// real kernel, and real packets show what the rules do.
package forwarding
