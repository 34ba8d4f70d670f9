package xtables

import (
	"context"
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
)

// Finder looks for iptables, and remembers what it saw. It is for one goroutine
// and one piece of work: make a new one to see binaries that were fixed since.
// The zero value looks in this process's own mount namespace only.
type Finder struct {
	// Host is searched before this process's own namespace. Its iptables wrote
	// the node's rules, and its lock file is the one that others take.
	Host mountns.Namespace
	// Cache, if set, is a folder in which a binary's version is kept by the
	// identity of its file, which saves a process. A binary that fails in spite
	// of that is dropped from it.
	Cache *os.Root
	// Trace, if set, is told of every command that was run.
	Trace func(Traced)
	// PassedOver, if set, is told of each faulty binary that came before the one
	// that is used, every time. One that is merely in the other mode is not faulty.
	PassedOver func(*cause.Error)
	// LastResort, if set, is a folder that is searched after PATH and the usual ones.
	LastResort string
	// Chose, if set, is told of the binary that is used, every time.
	Chose func(Binary)
	// Conn, if set, is the socket through which nf_tables is read. It is for
	// this module's plugins, which keep one because closing it can wait for the kernel.
	Conn *netfilter.Conn

	// seen goes by namespace and path alone.
	seen map[Binary]*candidate
	// longestHang is the longest that a binary was waited for in vain.
	longestHang time.Duration
	// shortage is the last lack of descriptors, processes or memory that was waited for.
	shortage *cause.Error
}

// Traced is a command that was run.
type Traced struct {
	Namespace mountns.Namespace
	Words     []string
	Status    int
	Took      time.Duration
}

// Binary is an iptables or ip6tables, with the save and restore tools beside it.
type Binary struct {
	Namespace mountns.Namespace
	Path      string
	Mode      Mode
	Version   Version
}

func (b Binary) String() string {
	return fmt.Sprintf("%s (%s)", strings.TrimSpace(b.Path+" "+b.Version.String()), b.Namespace)
}

// Defect says what is known to be wrong with this version in this mode, if anything.
func (b Binary) Defect() string {
	switch {
	case b.Mode != NFT:
		return ""
	case !b.Version.atLeast(1, 8, 4):
		return "in nft mode, 1.8.0 to 1.8.3 can duplicate rules or loop"
	case b.Version == Version{1, 8, 7}:
		return "in nft mode, 1.8.7 misreads the mark matches that later versions write"
	}
	return ""
}

// Verdict is a binary, and why it cannot be used if it cannot.
type Verdict struct {
	Binary
	Rejection *cause.Error
}

// Survey probes every candidate of both modes, in the order of the search.
func (f *Finder) Survey(ctx context.Context, family Family) (verdicts []Verdict) {
	for c := range f.candidates(family, NFT, Legacy) {
		rejection := f.probe(ctx, c)
		verdicts = append(verdicts, Verdict{c.Binary, rejection})
	}
	return verdicts
}

// Find returns the best binary of a mode. In each namespace it tries the plain
// name and then the mode's, folder by folder, PATH before the usual folders, and
// versions with a known defect last. It waits for a slow binary, and passes over
// one that hangs for half of ctx's time. The error names every one that it rejected.
func (f *Finder) Find(ctx context.Context, mode Mode, family Family) (Binary, error) {
	c, err := f.find(ctx, mode, family)
	if err != nil {
		return Binary{}, err
	}
	return c.Binary, nil
}

// Direct is Find for a caller that lets another program run iptables. It returns the file to which that program's
// commands, under their plain names, may be linked. It returns no file if they need Run, because the
// binary is in another mount namespace, is not iptables' own, or would wait for the lock now.
func (f *Finder) Direct(ctx context.Context, mode Mode, family Family) (file string, err error) {
	c, err := f.find(ctx, mode, family)
	if err != nil || c.Namespace != mountns.Here() || c.wouldWait() {
		return "", err
	}
	return c.multiCall, nil
}

func (f *Finder) find(ctx context.Context, mode Mode, family Family) (*candidate, error) {
	var rejections []*cause.Error
	var best *candidate
	for c := range f.candidates(family, mode) {
		if best != nil && best.Namespace != c.Namespace {
			break
		}
		switch rejection := f.probe(ctx, c); {
		case isShortage(rejection):
			return nil, rejection
		case rejection != nil && (mode == NFT || c.Mode != NFT):
			rejections = append(rejections, rejection)
		case c.Mode != mode:
			mismatch := cause.New(cause.ModeMismatch, fmt.Sprintf("%s is in %s mode", c.name(Plain), c.Mode))
			rejections = append(rejections, mismatch.WithEvidence(c.evidence(Plain, Result{})))
		case best == nil || c.Defect() == "":
			best = c
		}
		if best != nil && best.Defect() == "" {
			break
		}
	}
	if best == nil {
		return nil, f.noUsableBinary(mode, family, rejections)
	}
	for _, rejection := range rejections {
		if f.PassedOver != nil && rejection.Kind != cause.ModeMismatch {
			f.PassedOver(rejection)
		}
	}
	if f.Chose != nil {
		f.Chose(best.Binary)
	}
	return best, nil
}

func (f *Finder) noUsableBinary(mode Mode, family Family, rejections []*cause.Error) error {
	wanted := fmt.Sprintf("no usable %s in %s mode", family.Command(), mode)
	if len(rejections) == 0 {
		return cause.New(cause.BinaryMissing, fmt.Sprintf("%s: there is none in %s (searched: %s)",
			wanted, strings.Join(proc.Folders(), ":"), strings.Trim(fmt.Sprint(f.namespaces()), "[]")))
	}
	// One that would have done, had it worked, says more than one of the wrong mode.
	relevant := max(0, slices.IndexFunc(rejections, func(r *cause.Error) bool { return r.Kind != cause.ModeMismatch }))
	failure := *rejections[relevant]
	var details []string
	for _, other := range slices.Delete(rejections, relevant, relevant+1) {
		details = append(details, other.Detail())
	}
	failure.Summary = wanted + ": " + strings.Join(append(details, failure.Summary), ", and ")
	return &failure
}

func (f *Finder) namespaces() []mountns.Namespace {
	return slices.Compact([]mountns.Namespace{f.Host, mountns.Here()})
}

// candidates yields each file that might be an iptables of the modes.
// A file that several paths lead to comes once for each name that it has.
func (f *Finder) candidates(family Family, modes ...Mode) iter.Seq[*candidate] {
	names := []string{family.Command()}
	for _, mode := range modes {
		names = append(names, family.Command()+"-"+string(mode))
	}
	folders := proc.Folders()
	if f.LastResort != "" {
		folders = append(folders, f.LastResort)
	}
	return func(yield func(*candidate) bool) {
		var given []*candidate
		for _, namespace := range f.namespaces() {
			for _, folder := range folders {
				for _, name := range names {
					c := f.candidateAt(Binary{Namespace: namespace, Path: filepath.Join(folder, name)}, family)
					if c == nil || slices.ContainsFunc(given, c.isSameFileAs) {
						continue
					}
					given = append(given, c)
					if !yield(c) {
						return
					}
				}
			}
		}
	}
}

func (f *Finder) candidateAt(where Binary, family Family) *candidate {
	c, known := f.seen[where]
	if !known {
		if f.seen == nil {
			f.seen = map[Binary]*candidate{}
		}
		// One that could not be looked at for a passing reason is looked at again.
		if c = inspect(where, family); c == nil || !isShortage(c.rejection) {
			f.seen[where] = c
		}
	}
	return c
}
