package logging

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
)

func read(path string) string {
	text, _ := os.ReadFile(path)
	return string(text)
}

func TestTheFileFollowsTheLevelAndStderrAlwaysGetsWarnings(t *testing.T) {
	for level, want := range map[logrus.Level]int{logrus.ErrorLevel: 1, logrus.WarnLevel: 2, logrus.InfoLevel: 3, logrus.DebugLevel: 4} {
		var stderr strings.Builder
		log, path := New(&stderr), filepath.Join(t.TempDir(), "new", "a.log")
		AddFile(log, mountns.Here(), path, level)

		for _, each := range logrus.AllLevels[logrus.ErrorLevel:] {
			log.Log(each, "said")
		}

		if got := read(path); strings.Count(got, `"msg":"said"`) != want {
			t.Errorf("at %s, the file has:\n%s", level, got)
		}
		if got := stderr.String(); got != "level=error msg=said\nlevel=warning msg=said\n" {
			t.Errorf("at %s, stderr has:\n%s", level, got)
		}
	}
}

func TestAMessageGivesEveryJoinedCauseOnOneLine(t *testing.T) {
	held := cause.New(cause.LockTimeout, "held").WithRemedy("wait")
	for want, err := range map[string]error{
		"lock-timeout: held; wait": fmt.Errorf("outer: %w", held),
		"lock-timeout: held; wait; also unknown: EOF; run `portmap-shim doctor`": errors.Join(errors.Join(nil, held), io.EOF),
	} {
		if got := Message(err); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestClipCutsBetweenLettersAndTellsTheSize(t *testing.T) {
	want := strings.Repeat("€", maxFieldLength/3) + "... (30000 bytes in all)"
	if got := Clip(strings.Repeat("€", 10000)); got != want || Clip("short") != "short" {
		t.Errorf("it ends in %q", got[len(got)-40:])
	}
}

func TestConcurrentWritersTearNoLineAndKeepTheBound(t *testing.T) {
	const writers = 8
	file, line := boundedFile{path: filepath.Join(t.TempDir(), "a.log")}, strings.Repeat("x", 9999)+"\n"
	var group sync.WaitGroup
	for range writers {
		group.Go(func() {
			for range 4 * sizeLimit / writers / len(line) {
				_, _ = file.Write([]byte(line))
			}
		})
	}
	group.Wait()

	for _, path := range []string{file.path, file.path + ".1"} {
		if text := read(path); len(text) > sizeLimit*3/2 || strings.ReplaceAll(text, line, "") != "" {
			t.Errorf("%s has %d bytes, or a torn line", path, len(text))
		}
	}
	if read(file.path+".1") == "" {
		t.Error("the older lines are gone")
	}
}

func TestALogThatCannotBeRenamedIsStillBounded(t *testing.T) {
	file := boundedFile{path: filepath.Join(t.TempDir(), "a.log")}
	if err := errors.Join(os.Mkdir(file.path+".1", 0o700), os.WriteFile(file.path, make([]byte, sizeLimit), 0o600)); err != nil {
		t.Fatal(err)
	}
	for _, line := range []string{"first\n", "second\n"} {
		_, _ = file.Write([]byte(line))
	}
	if got := read(file.path); got != "first\nsecond\n" {
		t.Errorf("it has %d bytes: %.20q", len(got), got)
	}
}
