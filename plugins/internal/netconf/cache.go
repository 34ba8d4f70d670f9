package netconf

import (
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/plugins/internal/config"
)

// CacheDir is libcni's default folder.
const CacheDir = "/var/lib/cni/results"

// CachedAttachment is one cached ADD.
type CachedAttachment struct {
	Container string `json:"containerId"`
	Network   string `json:"networkName"`
	Interface string `json:"ifName"`
	Netns     string `json:"netns"`
	// Config is the conflist that the DEL will use.
	Config []byte `json:"config"`

	// Pod is "namespace/name", as far as CNI_ARGS told.
	Pod       string         `json:"-"`
	Addresses []netip.Prefix `json:"-"`
	Added     time.Time      `json:"-"`
	// Runs is true if there is a file at Netns.
	Runs bool `json:"-"`
}

// ReadCache returns the host's attachments, but for those that cannot be read.
func ReadCache(host mountns.Namespace) (attachments []CachedAttachment) {
	_ = host.Do(func() error { // a host that cannot be entered has none to show
		entries, _ := os.ReadDir(CacheDir)
		for _, entry := range entries {
			if attachment, err := read(filepath.Join(CacheDir, entry.Name())); err == nil && attachment.Container != "" {
				attachments = append(attachments, attachment)
			}
		}
		return nil
	})
	return attachments
}

func read(path string) (CachedAttachment, error) {
	var file struct {
		CachedAttachment
		Args   [][2]string     `json:"cniArgs"`
		Result json.RawMessage `json:"result"`
	}
	info, err := os.Stat(path)
	if err != nil {
		return CachedAttachment{}, err
	}
	text, _ := os.ReadFile(path)
	if err := json.Unmarshal(text, &file); err != nil {
		return CachedAttachment{}, err
	}
	var args []string
	for _, pair := range file.Args {
		args = append(args, pair[0]+"="+pair[1])
	}
	result, _ := config.ParseResult(file.Result) // without it there are no addresses
	file.Pod, file.Addresses, file.Added = config.PodIn(strings.Join(args, ";")), result.Addresses(""), info.ModTime()
	_, err = os.Stat(file.Netns)
	file.Runs = err == nil
	return file.CachedAttachment, nil
}
