package cause

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"syscall"
	"testing"
)

func TestAnyErrorHasARootCause(t *testing.T) {
	for want, err := range map[Kind]error{
		LockTimeout:      errors.Join(io.EOF, fmt.Errorf("outer: %w", New(LockTimeout, "held")), New(BinaryBroken, "later")),
		CommandTimeout:   fmt.Errorf("waiting: %w", context.DeadlineExceeded),
		PermissionDenied: &fs.PathError{Op: "open", Path: "/x", Err: syscall.EACCES},
		StaleState:       Wrap(StaleState, syscall.EACCES),
		Unknown:          io.EOF,
	} {
		if got := Of(err).Kind; got != want || !Is(err, want) || Is(err, VersionSkew) {
			t.Errorf("%v: got %s, want %s alone", err, got, want)
		}
	}
	if Of(nil) != nil || Is(nil, Kinds()...) {
		t.Error("no error has a cause")
	}
}

func TestTheErrorUnderneathCanStillBeFound(t *testing.T) {
	if err := Of(fmt.Errorf("reading: %w", io.EOF)); !errors.Is(err, io.EOF) {
		t.Errorf("%v hides it", err)
	}
}

func TestEachKindHasARemedyOfItsOwn(t *testing.T) {
	owners := map[string]Kind{}
	for _, kind := range Kinds() {
		if other, taken := owners[kind.Remedy()]; taken {
			t.Errorf("%s has the remedy of %s", kind, other)
		}
		owners[kind.Remedy()] = kind
	}
}

func TestAMessageIsOneLineOfCauseEvidenceAndRemedy(t *testing.T) {
	for want, evidence := range map[string]Evidence{
		`unknown: it failed; mend it`: {},
		`unknown: it failed (/sbin/x v1.8.9, namespace host, exit status 4, stderr "a\n\x1b[2Jb"); mend it`: {"/sbin/x", "host", "v1.8.9", 4, "a\n\x1b[2Jb\n"},
		`unknown: it failed (stderr "` + strings.Repeat("x", 1000) + `" and 4000 bytes more); mend it`:      {Stderr: strings.Repeat("x", 5000)},
	} {
		if got := New(Unknown, "it failed").WithEvidence(evidence).WithRemedy("mend it").Error(); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}
