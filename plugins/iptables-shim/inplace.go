package main

import (
	"cmp"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/chained"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/delegate"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// inPlaceOf returns this program's path if it has another plugin's name, and else nothing.
func inPlaceOf() string {
	self, err := os.Executable()
	if err != nil || strings.Contains(filepath.Base(self), netconf.Wrapper) {
		return ""
	}
	return self
}

// becomeOriginalUnlessNeeded returns only if the call is one to wrap. The request is then still on stdin.
func becomeOriginalUnlessNeeded(path string) {
	verb := plugin.Verb(os.Getenv("CNI_COMMAND"))
	if verb != "" && verb != "VERSION" && !delegate.IsWrapped() {
		text, err := peekStdin()
		if err != nil || needsWrapping(verb, filepath.Base(path), text) {
			return
		}
	}
	original, err := netconf.Original(path)
	if err == nil {
		err = unix.Exec(original, append([]string{original}, os.Args[1:]...), os.Environ())
	}
	problem := path + " cannot run its original: " + logging.Message(err)
	_ = types.NewError(types.ErrInternal, problem, "").Print() // the exit status says it too
	os.Exit(1)
}

// needsWrapping is false for a request that runs no iptables, and for one that only the original may understand.
func needsWrapping(verb plugin.Verb, name string, text []byte) bool {
	switch {
	case chained.WritesNoRules(name, text):
		return false
	case verb == plugin.Del:
		return true
	}
	request, malformed := config.Parse(text)
	settings, badSettings := request.Settings()
	_, badPaths := config.CheckPaths(settings)
	cniVersion, _ := request.Version()
	return cmp.Or(malformed, badSettings, badPaths) == nil && slices.Contains(version.All.SupportedVersions(), cniVersion)
}

// peekStdin returns the request, and leaves a copy of it as stdin.
func peekStdin() ([]byte, error) {
	fd, err := unix.MemfdCreate("request", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "request")
	defer file.Close()
	text, unread := io.ReadAll(io.LimitReader(os.Stdin, config.SizeLimit+1))
	_, unwritten := file.WriteAt(text, 0)
	return text, cmp.Or(unread, unwritten, unix.Dup3(fd, 0, 0))
}
