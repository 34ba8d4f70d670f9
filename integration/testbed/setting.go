package testbed

import (
	"os"
	"strconv"
)

// Setting returns the number in an environment variable, such as a random test's seed.
func (n *Node) Setting(name string, fallback int) int {
	n.Helper()
	text := os.Getenv(name)
	if text == "" {
		return fallback
	}
	value, err := strconv.Atoi(text)
	if err != nil {
		n.Fatalf("%s: %v", name, err)
	}
	return value
}
