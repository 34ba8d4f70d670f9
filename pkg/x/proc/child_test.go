package proc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
)

func shell(ctx context.Context, script string, stdin []byte) (Result, error) {
	return Run(ctx, Command{Path: "/bin/sh", Args: []string{"-c", script}, Env: ToolEnvironment(false), Stdin: stdin})
}

func TestStreamsAndStatusComeBack(t *testing.T) {
	large := strings.Repeat("x", 1<<20)
	for _, row := range []struct {
		script, stdin, stdout, stderr string
		status                        int
	}{
		{"cat; echo oh >&2; exit 3", "in", "in", "oh\n", 3},
		{"cat", large, large, "", 0},
		{"true", large, "", "", 0},
		{"cat >&2", large, "", large[:stderrLimit], 0},
		{"exec 2>&- 3<&-; echo on", "", "on\n", "", 0},
		{"kill -TERM $$", "", "", "", 143},
	} {
		got, err := shell(t.Context(), row.script, []byte(row.stdin))
		if err != nil || string(got.Stdout) != row.stdout || string(got.Stderr) != row.stderr || got.Status != row.status {
			t.Errorf("%s: got %.40q, %.40q, status %d, %v", row.script, got.Stdout, got.Stderr, got.Status, err)
		}
	}
}

func TestAProgramThatCannotStartIsNamed(t *testing.T) {
	if _, err := Run(t.Context(), Command{Path: "/absent"}); !errors.Is(err, fs.ErrNotExist) || !strings.Contains(err.Error(), "/absent") {
		t.Errorf("got %v", err)
	}
}

func TestNothingStartsAfterTheDeadline(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	if got, err := shell(ctx, "echo ran", nil); !errors.Is(err, context.DeadlineExceeded) || got.Stdout != nil {
		t.Errorf("got %q, %v", got.Stdout, err)
	}
}

func TestAGrandchildEndsWithTheRun(t *testing.T) {
	for ending, want := range map[string]error{"exit": nil, "wait": context.Canceled} {
		// The pipe is open for as long as the grandchild lives.
		pipe := filepath.Join(t.TempDir(), "pipe")
		if err := syscall.Mkfifo(pipe, 0o600); err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		var watcher sync.WaitGroup
		watcher.Go(func() {
			file, _ := os.Open(pipe)
			defer file.Close()
			if want != nil {
				cancel()
			}
			if said, err := io.ReadAll(file); len(said) > 0 || err != nil {
				t.Errorf("after %s, the grandchild said %q, %v", ending, said, err)
			}
		})

		_, err := shell(ctx, "exec 4>"+pipe+"; (sleep 60; echo alive >&4) & "+ending, nil)

		watcher.Wait()
		cancel()
		if !errors.Is(err, want) {
			t.Errorf("after %s: got %v, want %v", ending, err, want)
		}
	}
}

func TestFoldersAreAbsoluteAndComeOnceWithPathFirst(t *testing.T) {
	t.Setenv("PATH", "/opt/bin::.:bin:/sbin:/opt/bin")
	if got := strings.Join(Folders(), ":"); !strings.HasPrefix(got, "/opt/bin:/sbin:/usr/local/sbin:/usr/sbin:/usr/local/bin:/usr/bin:/bin:/var/lib/rancher/") {
		t.Errorf("got %s", got)
	}
}

func TestTheLastValueOfAVariableCounts(t *testing.T) {
	if got, err := Run(t.Context(), Command{Path: "/usr/bin/env", Env: []string{"A=1", "AB=2", "A=3"}}); string(got.Stdout) != "AB=2\nA=3\n" {
		t.Errorf("got %q, %v", got.Stdout, err)
	}
}

func TestALockHolderIsDescribedAsFarAsItCanBeSeen(t *testing.T) {
	for pid, want := range map[int]string{
		os.Getpid(): fmt.Sprintf("PID %d (proc.test)", os.Getpid()),
		0:           "a process in another PID namespace",
		1 << 23:     "a child of PID 8388608",
	} {
		if got := Describe(pid); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
