package install

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// draftPath is where a file's next version is prepared. No runtime loads that
// extension. The name is fixed so that a later run finds what a killed one left.
func draftPath(path string) string {
	dir, name := filepath.Split(path)
	return dir + "." + name[:min(len(name), 200)] + ".shim-draft"
}

func discardDraft(path string) { _ = os.Remove(draftPath(path)) } // there only after a kill

// replace has a draft prepared, and renames it to path. A link at path is
// replaced, and not followed.
func replace(path string, prepare func(draft string) error) error {
	discardDraft(path)
	defer discardDraft(path)
	if err := prepare(draftPath(path)); err != nil {
		return err
	}
	return publishDraft(path)
}

func publishDraft(path string) error {
	if err := os.Rename(draftPath(path), path); err != nil {
		return err
	}
	// After a power cut, a later step must not be on the disk without this one.
	folder, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer folder.Close()
	return folder.Sync()
}

func create(path string, content io.Reader, mode fs.FileMode) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, content)
	return cmp.Or(err, file.Chmod(mode), file.Sync(), file.Close())
}

// writeJSON writes nothing if the file has that content already.
func writeJSON[T journal | []string](path string, value T, folderMode fs.FileMode) error {
	discardDraft(path)
	text, err := json.MarshalIndent(value, "", "  ")
	text = append(text, '\n')
	if old, _ := os.ReadFile(path); err != nil || bytes.Equal(old, text) {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), folderMode); err != nil {
		return err
	}
	return replace(path, func(draft string) error { return create(draft, bytes.NewReader(text), 0o644) })
}

// rewriteFile changes the text of the file that a path leads to, and nothing else about it.
func rewriteFile(path string, old, text []byte) error {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	stat := info.Sys().(*syscall.Stat_t)
	draft := draftPath(path)
	defer discardDraft(path)
	if err := create(draft, bytes.NewReader(text), 0o600); err != nil {
		return err
	}
	copyAttributes(path, draft)
	chownErr := cmp.Or(os.Chown(draft, int(stat.Uid), int(stat.Gid)), os.Chmod(draft, info.Mode()))
	switch now, err := os.ReadFile(path); {
	case err != nil || !bytes.Equal(now, old):
		return cmp.Or(err, errors.New("something else changed it meanwhile; try again"))
	case stat.Nlink > 1 || chownErr != nil || isMountPoint(path):
		// A rename would break its hard links or change its owner, or be refused.
		return overwrite(path, len(old), text)
	}
	return publishDraft(path)
}

// overwrite leaves valid JSON at each step: one write, padded to the old length, and then the truncation.
func overwrite(path string, oldLength int, text []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	padding := bytes.Repeat([]byte(" "), max(0, oldLength-len(text)))
	if _, err := file.Write(append(bytes.Clone(text), padding...)); err != nil {
		return err
	}
	return cmp.Or(file.Truncate(int64(len(text))), file.Sync())
}

// cleanUpAfterKill removes what a killed rewriteFile left: its draft, and overwrite's padding.
func cleanUpAfterKill(path string) {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return
	}
	draft, err := os.ReadFile(draftPath(path))
	if err != nil {
		return
	}
	text, _ := os.ReadFile(path)
	if padding, begins := bytes.CutPrefix(text, draft); begins && len(padding) > 0 && len(bytes.Trim(padding, " ")) == 0 {
		_ = os.Truncate(path, int64(len(draft))) // with its padding the file is as good
	}
	discardDraft(path)
}

// copyAttributes carries over ACLs and security labels, as far as this process may.
func copyAttributes(from, to string) {
	names, content := make([]byte, 1<<16), make([]byte, 1<<16)
	size, _ := unix.Listxattr(from, names)
	for name := range strings.SplitSeq(string(names[:max(size, 0)]), "\x00") {
		if size, err := unix.Getxattr(from, name, content); err == nil {
			_ = unix.Setxattr(to, name, content[:size], 0)
		}
	}
}

func isMountPoint(path string) bool {
	var stat unix.Statx_t
	return unix.Statx(unix.AT_FDCWD, path, 0, 0, &stat) == nil && stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}

func isSameFile(a, b string) bool {
	first, _ := os.Stat(a)
	second, _ := os.Stat(b)
	return os.SameFile(first, second)
}

func isAbsent(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}
