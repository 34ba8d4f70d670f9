package config

import (
	"errors"
	"path/filepath"
	"strings"
	"time"
	"unicode"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// Settings are the keys that both plugins have.
type Settings struct {
	// Mode is empty for "auto".
	Mode            xtables.Mode
	HostRoot        string
	Timeout         time.Duration
	TeardownTimeout time.Duration
	DataDir         string
	LogFile         string
	LogLevel        logrus.Level
}

// Defaults are the settings of a request that has none.
func Defaults() Settings {
	dataDir, logDir := defaultDirs()
	return Settings{
		Timeout:         time.Minute,
		TeardownTimeout: 10 * time.Second,
		DataDir:         dataDir,
		LogFile:         filepath.Join(logDir, "portmap-shim.log"),
		LogLevel:        logrus.InfoLevel,
	}
}

// Settings returns usable settings even with an error: a bad key has its default.
func (r *Request) Settings() (Settings, error) {
	s := Defaults()
	mode, badMode := oneOf(r.IptablesMode, "iptablesMode", "auto", xtables.Legacy, xtables.NFT)
	if mode != "auto" {
		s.Mode = mode
	}
	level, badLevel := oneOf(r.LogLevel, "logLevel", "error", "warn", "warning", "info", "debug")
	if level != "" {
		s.LogLevel, badLevel = logrus.ParseLevel(level)
	}
	err := errors.Join(
		badMode,
		r.HostRoot.path("hostRoot", "", &s.HostRoot),
		r.Timeout.duration("timeout", &s.Timeout),
		r.TeardownTimeout.duration("teardownTimeout", &s.TeardownTimeout),
		r.DataDir.path("dataDir", "", &s.DataDir),
		r.LogFile.path("logFile", ".log", &s.LogFile),
		badLevel,
	)
	return s, err
}

func (v value) duration(key string, into *time.Duration) error {
	if v == nil {
		return nil
	}
	text, _ := v.text(key)
	duration, err := time.ParseDuration(strings.ToLower(text))
	if err != nil || duration <= 0 {
		return v.invalid(key, `must be a time above zero with its unit, such as "30s"`)
	}
	*into = duration
	return nil
}

func (v value) path(key, suffix string, into *string) error {
	switch path, err := v.text(key); {
	case path == "":
		return err
	case !filepath.IsAbs(path) || strings.ContainsFunc(path, unicode.IsControl):
		return v.invalid(key, "must be an absolute path")
	case !strings.HasSuffix(path, suffix):
		return v.invalid(key, "must end in "+suffix)
	default:
		*into = filepath.Clean(path)
		return nil
	}
}
