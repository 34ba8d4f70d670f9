package xtables

import (
	"context"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
)

// shortProbe is how long `--version` may take when there is no reason for patience.
const shortProbe = 3 * time.Second

// candidate is a file with the name of an iptables.
type candidate struct {
	Binary
	family            Family
	file, restoreFile fs.FileInfo
	// multiCall is the binary of iptables' own that Path led to, if it led to one.
	// That file is what runs, because update-alternatives may turn the links to the other mode.
	multiCall string
	rejection *cause.Error
	// settledUpTo is the longest wait that would tell nothing new: none before a probe
	// and after a shortage, what it was given if it hung, and otherwise any.
	settledUpTo time.Duration
	// restoreLocks is true of an old iptables-restore that was seen to take the
	// lock all the same, as Red Hat's does.
	restoreLocks bool
}

// inspect returns nil if there is no file, or if it is this very program.
func inspect(where Binary, family Family) *candidate {
	c := &candidate{Binary: where, family: family}
	err := c.Namespace.Do(func() error {
		resolved, absent := filepath.EvalSymlinks(c.Path)
		if absent != nil {
			return nil
		}
		if own, _ := filepath.Match("xtables-*multi", filepath.Base(resolved)); own && isELF(resolved) {
			c.multiCall = resolved
		}
		c.file, _ = os.Stat(resolved)
		c.restoreFile, _ = os.Stat(c.Path + string(Restore))
		return nil
	})
	if err != nil {
		c.rejection = cause.Of(err)
		return c
	}
	if c.file == nil || c.file.IsDir() {
		return nil
	}
	if self, _ := os.Stat("/proc/self/exe"); os.SameFile(self, c.file) {
		return nil
	}
	return c
}

// isELF tells a binary from a script, which learns the name that it was called by from its path alone.
func isELF(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	var magic [4]byte
	_, _ = file.Read(magic[:]) // what is not read does not match
	return string(magic[:]) == "\x7fELF"
}

func (c *candidate) name(tool Tool) string { return filepath.Base(c.Path) + string(tool) }

func (c *candidate) isSameFileAs(other *candidate) bool {
	isClosed := c.file == nil // the namespace is closed to us, which needs saying only once
	return c.Namespace == other.Namespace && (isClosed || c.name(Plain) == other.name(Plain) && os.SameFile(c.file, other.file))
}

func (c *candidate) evidence(tool Tool, result Result) cause.Evidence {
	return cause.Evidence{
		Path: c.Path + string(tool), Namespace: c.Namespace.String(), Version: c.Version.String(),
		ExitStatus: result.Status, Stderr: string(result.Stderr),
	}
}

// probe learns the candidate's version and mode, or returns why it is no use.
func (f *Finder) probe(ctx context.Context, c *candidate) *cause.Error {
	// One that hung under a short deadline may only have been slow.
	if c.file != nil && f.probeLimit(ctx) > c.settledUpTo {
		c.settledUpTo = math.MaxInt64
		if c.rejection = f.identify(ctx, c); isShortage(c.rejection) {
			c.settledUpTo = 0
		}
	}
	return c.rejection
}

// probeLimit is half of the time that is left: on a busy node `--version` is slow,
// and yet the next binary must get a turn. Once one has hung, the rest get less.
func (f *Finder) probeLimit(ctx context.Context) time.Duration {
	limit := defaultTimeout / 2
	if deadline, ok := ctx.Deadline(); ok {
		limit = max(time.Nanosecond, time.Until(deadline)/2)
	}
	if limit <= f.longestHang || !mayWait(ctx) {
		return min(limit, shortProbe)
	}
	return limit
}

func (f *Finder) identify(ctx context.Context, c *candidate) *cause.Error {
	if !f.loadVersion(c) {
		banner, failure := f.banner(ctx, c, Plain)
		if failure != nil {
			return failure
		}
		c.Version, c.Mode, _ = parseBanner(banner)
		// Only iptables' own binaries are cached. A script or a wrapper may answer otherwise tomorrow without changing.
		if f.Cache != nil && c.multiCall != "" {
			_ = f.Cache.WriteFile(c.cacheName(), []byte(banner), 0o600) // without it, the next call probes again
		}
	}
	switch {
	case c.restoreFile == nil:
		return cause.New(cause.BinaryMissing, c.name(Plain)+" has no restore tool beside it").
			WithEvidence(c.evidence(Restore, Result{}))
	case os.SameFile(c.file, c.restoreFile) || !c.Version.atLeast(1, 8, 0):
		return nil
	}
	// Links that were made by hand can leave the two tools in different modes.
	banner, failure := f.banner(ctx, c, Restore)
	if _, mode, _ := parseBanner(banner); failure == nil && mode != c.Mode {
		failure = cause.New(cause.ModeMismatch,
			fmt.Sprintf("%s is in %s mode but its restore tool is in %s mode", c.name(Plain), c.Mode, mode)).
			WithEvidence(c.evidence(Restore, Result{}))
	}
	return failure
}

// banner runs `--version`, and waits out a shortage.
func (f *Finder) banner(ctx context.Context, c *candidate, tool Tool) (banner string, failure *cause.Error) {
	ctx, cancel := withDeadline(ctx)
	defer cancel()
	for range retry.Attempts(ctx) {
		if banner, failure = f.askVersion(ctx, c, tool); !isShortage(failure) {
			break
		}
		if f.shortage = failure; !mayWait(ctx) {
			break
		}
	}
	return banner, failure
}

func (f *Finder) askVersion(ctx context.Context, c *candidate, tool Tool) (string, *cause.Error) {
	limit := f.probeLimit(ctx)
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()

	result, err := f.exec(ctx, c, Invocation{Tool: tool, Args: []string{"--version"}})
	timedOut := err != nil && ctx.Err() != nil
	var failure *cause.Error
	switch _, _, ok := parseBanner(string(result.Stdout)); {
	case timedOut && f.shortage != nil:
		return "", f.shortage // that took the time, so this binary has had no fair turn
	case timedOut:
		c.settledUpTo, f.longestHang = limit, max(limit, f.longestHang)
		failure = cause.New(cause.CommandTimeout,
			fmt.Sprintf("%s --version gave no answer in %s", c.name(tool), limit.Round(time.Millisecond)))
	case err != nil || result.Status != 0:
		if failure = c.diagnose(tool, result, err); failure.Kind == cause.Unknown {
			failure = cause.New(cause.BinaryBroken, c.name(tool)+" --version failed")
		}
		if tool == Plain && c.missingModule(result) == nftablesModule {
			c.Mode = NFT // only that mode fails so
		}
	case !ok:
		failure = cause.New(cause.BinaryBroken, fmt.Sprintf("%s --version printed %.80q", c.name(tool), result.Stdout))
	default:
		return string(result.Stdout), nil
	}
	return "", failure.WithEvidence(c.evidence(tool, result))
}

// cacheName changes whenever the file is replaced or written to.
func (c *candidate) cacheName() string {
	stat := c.file.Sys().(*syscall.Stat_t)
	return fmt.Sprintf("version-%x-%x-%x-%x", stat.Dev, stat.Ino, stat.Size, stat.Ctim.Nano())
}

func (f *Finder) loadVersion(c *candidate) (ok bool) {
	if f.Cache != nil {
		banner, _ := f.Cache.ReadFile(c.cacheName())
		if strings.HasSuffix(string(banner), "\n") { // else it is absent or half written
			c.Version, c.Mode, ok = parseBanner(string(banner))
		}
	}
	return ok
}
