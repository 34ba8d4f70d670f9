// Package cli is the operator's tool.
package cli

// Main runs a command, and returns the exit status.
func Main([]string) int { return 2 }
