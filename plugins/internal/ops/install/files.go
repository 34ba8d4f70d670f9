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
	"slices"
	"strings"
)

const draftSuffix = ".shim-draft"

// IsDraft reports whether a file is one in which install prepares another's next version.
func IsDraft(path string) bool { return strings.HasSuffix(path, draftSuffix) }

// discardDrafts removes what a killed run left in a folder.
func discardDrafts(dir string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if IsDraft(entry.Name()) {
			_ = os.Remove(filepath.Join(dir, entry.Name())) // replace says so if it is in the way
		}
	}
}

// replace has a draft prepared, and renames it to path. A link at path is
// replaced, and not followed.
func replace(path string, prepare func(draft string) error) error {
	draft := filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+draftSuffix)
	_ = os.Remove(draft) // it is there only after a kill
	defer os.Remove(draft)
	if err := prepare(draft); err != nil {
		return err
	}
	if err := os.Rename(draft, path); err != nil {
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

// overwrite shortens a conflist in place, so that it keeps its links, owner and ACL. It is valid
// JSON at each step: one write, padded to the old length, and then the truncation.
func overwrite(path string, old, text []byte) error {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if now, err := io.ReadAll(file); err != nil || !bytes.Equal(now, old) {
		return cmp.Or(err, errors.New("something else changed it meanwhile; try again"))
	}
	padding := bytes.Repeat([]byte(" "), max(0, len(old)-len(text)))
	if _, err := file.WriteAt(slices.Concat(text, padding), 0); err != nil {
		return err
	}
	return cmp.Or(file.Truncate(int64(len(text))), file.Sync())
}

func isAbsent(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}
