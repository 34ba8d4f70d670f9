// Package faults tests the design's promises on nodes where something is broken:
// the binaries, the locks, the disk, the request or the plugin's own last run.
package faults
