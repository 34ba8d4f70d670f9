package doctor

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// Status says whether a candidate is used: one of these, or the name of a cause.
type Status string

// The statuses of a candidate that works.
const (
	Chosen    Status = "chosen"
	Usable    Status = "usable"
	OtherMode Status = "other-mode"
)

// Candidate is a file with the name of an iptables.
type Candidate struct {
	Namespace string       `json:"namespace"`
	Path      string       `json:"path"`
	Version   string       `json:"version,omitempty"`
	Mode      xtables.Mode `json:"mode,omitempty"`
	Status    Status       `json:"verdict"`
	Rejection *cause.Error `json:"rejection,omitempty"`
}

func (e *examiner) checkPrivileges() {
	const remedy = "run as root with that capability, and give it to the runtime too"
	if cause.Is(e.Node.Nftables().KernelSupport(), cause.PermissionDenied) {
		e.find(MissingCapability, Error,
			"this process lacks CAP_NET_ADMIN, without which no rule can be read or written", remedy)
	}
	if !proc.HasCapability(unix.CAP_NET_RAW) {
		e.find(MissingCapability, errorIf(e.Mode == xtables.Legacy),
			"this process lacks CAP_NET_RAW, which iptables-legacy needs", remedy)
	}
	e.findCause(MissingCapability, Error, "", e.Node.Host.Do(func() error { return nil }))
}

func errorIf(serious bool) Severity {
	if serious {
		return Error
	}
	return Warning
}

func (e *examiner) checkIptables(ctx context.Context) {
	for _, family := range xtables.Families() {
		binaries := e.Node.Finder.Survey(ctx, family)
		chosen, err := e.Node.Finder.Find(ctx, e.Mode, family)
		for _, v := range binaries {
			e.Candidates = append(e.Candidates, Candidate{
				v.Namespace.String(), v.Path, v.Version.String(), v.Mode, e.statusOf(v, chosen), v.Rejection,
			})
		}
		if family == xtables.IPv4 {
			e.binaries = binaries
		} else if _, absent := os.Stat("/proc/net/if_inet6"); absent != nil || e.has(NoUsableIptables) {
			continue
		}
		// Without ip6tables, pods that have only IPv4 are as well off as ever.
		severity := errorIf(family == xtables.IPv4)
		e.findCause(NoUsableIptables, severity, "", err)
		e.findUnsupported(MissingKernelFeature, severity, "", e.Node.Iptables(e.Mode).KernelSupport(family))
	}
	if e.Mode == xtables.Legacy {
		e.findUnsupported(MissingKernelFeature, errorIf(e.has(NoUsableIptables)), "there is no fallback for iptables: ",
			e.Node.Nftables().KernelSupport())
	}
	e.checkVersions()
	e.checkModes(ctx)
	e.checkLock()
}

func (e *examiner) statusOf(v xtables.Verdict, chosen xtables.Binary) Status {
	switch {
	case v.Rejection != nil:
		return Status(v.Rejection.Kind)
	case v.Binary == chosen:
		return Chosen
	case v.Mode == e.Mode:
		return Usable
	}
	return OtherMode
}

func (e *examiner) checkVersions() {
	var first []xtables.Binary // of each namespace
	for _, v := range e.binaries {
		if v.Rejection != nil {
			continue
		}
		if !slices.ContainsFunc(first, func(b xtables.Binary) bool { return b.Namespace == v.Namespace }) {
			first = append(first, v.Binary)
		}
		if defect := v.Defect(); defect != "" && v.Mode == e.Mode {
			e.find(KnownBadVersion, Warning, fmt.Sprintf("iptables %s (%s): %s", v.Version, v.Namespace, defect),
				"upgrade it to 1.8.8 or later")
		}
	}
	if len(first) == 2 && first[0].Version != first[1].Version {
		e.find(VersionsDiffer, Warning,
			fmt.Sprintf("%s and %s differ, and one may misread the other's rules", first[0], first[1]),
			"put the host's version in the container, or wrap its plugins in iptables-shim")
	}
}

func (e *examiner) checkModes(ctx context.Context) {
	other := xtables.NFT
	if e.Mode == other {
		other = xtables.Legacy
	}
	if stray, _ := xtables.HasRules(ctx, other); stray && e.modeHasRules {
		e.find(SplitModes, Warning,
			fmt.Sprintf("both legacy and nft hold rules, and packets pass through both; the node's mode is %s", e.Mode),
			fmt.Sprintf("read `iptables-%s-save`, and move what wrote those rules to %s", other, e.Mode))
	}
}

func (e *examiner) checkLock() {
	hostNS, ownNS := e.Node.Host, mountns.Here()
	host, here := xtables.InspectLock(hostNS), xtables.InspectLock(ownNS)
	shared := hostNS == ownNS || os.SameFile(host.File, here.File)
	const remedy = "if it stays held, find out what that process is waiting for"
	for _, lock := range []xtables.Lock{host, here} {
		if lock.File != nil && lock.File.IsDir() {
			e.find(LockIsFolder, errorIf(e.Mode == xtables.Legacy),
				lock.Path+" is a folder, as a hostPath mount makes it when the file is absent, "+
					"so iptables-legacy cannot take its lock",
				"give that hostPath the type FileOrCreate; then run `rmdir "+lock.Path+
					"` on the host, and restart the pods that mount it")
		}
	}
	if host.Held {
		e.find(LockHeld, Warning, fmt.Sprintf("%s is held by %s", host.Path, host.Holder), remedy)
	}
	if here.Held && !shared {
		e.find(LockHeld, Warning, fmt.Sprintf("this container's %s is held by %s", here.Path, here.Holder), remedy)
	}
	// Where neither has the file yet, it will be made in /run.
	hostRun, _ := os.Stat(filepath.Join(hostNS.Dir(), "run"))
	ownRun, _ := os.Stat("/run")
	hasIptables := slices.ContainsFunc(e.binaries, func(v xtables.Verdict) bool { return v.Namespace == ownNS })
	if hasIptables && !shared && (host.File != nil || here.File != nil || !os.SameFile(hostRun, ownRun)) {
		e.find(LockNotShared, Warning,
			here.Path+" here is not the host's, so iptables-legacy here and there can overwrite each other's changes",
			"mount the host's /run/xtables.lock into this container")
	}
}
