package plugin

import (
	"cmp"
	"fmt"
	"runtime/debug"
)

// The linker sets these in a build from a checkout.
var buildVersion, buildCommit string

// Release names a build.
type Release struct {
	Version string `json:"version"`
	Commit  string `json:"commit"`
}

func (r Release) String() string { return fmt.Sprintf("%s (commit %s)", r.Version, r.Commit) }

// CurrentRelease returns this binary's release. `go install` stamps it in Go's own way.
func CurrentRelease() Release {
	r := Release{buildVersion, buildCommit}
	if info, ok := debug.ReadBuildInfo(); ok {
		r.Version = cmp.Or(r.Version, info.Main.Version)
		for _, setting := range info.Settings {
			if setting.Key == "vcs.revision" {
				r.Commit = cmp.Or(r.Commit, setting.Value)
			}
		}
	}
	r.Commit = cmp.Or(r.Commit, "unknown")
	return r
}
