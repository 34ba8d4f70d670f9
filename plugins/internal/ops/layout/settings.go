package layout

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
)

// settings are the paths that one runtime's files and flags name.
//
// The files are in TOML, YAML, HCL, JSON and systemd's syntax. In each of those a path follows its key, so all
// are read as words. A decoder for each would slow the plugin's start, and would stop at a mistake in the file.
type settings struct {
	binDirs, confDirs, dataDirs []string
	// files are those that were read, and err tells of those that could not be.
	files []string
	err   error
}

// wordPattern matches a quoted string, a comment or a bare word.
var wordPattern = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`"[^"\n]*"|'[^'\n]*'|#.*|[^\s"'#=,\[\]{}\\\x{feff}]+`)
})

func wordsOf(text string) (words []string) {
	for _, word := range wordPattern().FindAllString(text, -1) {
		bare := strings.Trim(word, `"':`)
		switch {
		case bare == "" || word[0] == '#':
		case bare != word && !filepath.IsAbs(bare):
			words = append(words, wordsOf(bare)...) // a unit may quote flags together with their values
		default:
			words = append(words, bare)
		}
	}
	return words
}

// readFiles reads the files that match, and those in the folders that match.
func (s *settings) readFiles(patterns ...string) {
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(pattern) // a malformed pattern matches nothing
		inside, _ := filepath.Glob(pattern + "/*")
		for _, path := range append(matches, inside...) {
			info, err := os.Stat(path)
			if pattern == "" || err != nil || !info.Mode().IsRegular() || contains(s.files, path) {
				continue
			}
			text, err := os.ReadFile(path)
			s.files, s.err = append(s.files, path), errors.Join(s.err, err)
			s.readWords(wordsOf(string(text)), filepath.Dir(path))
		}
	}
}

func (s *settings) readArguments(process string) {
	line, _ := os.ReadFile(process + "/cmdline")
	s.readWords(strings.FieldsFunc(string(line), func(r rune) bool { return r == 0 || r == '=' }), process+"/cwd")
}

// readWords takes each path for a value of the last word that was none. Relative files are in dir.
func (s *settings) readWords(words []string, dir string) {
	var key string
	for _, word := range words {
		if (key == "imports" || key == "config") && filepath.Ext(word) != "" && !filepath.IsAbs(word) {
			word = filepath.Join(dir, word)
		}
		if !filepath.IsAbs(word) {
			key = word[strings.LastIndex(word, ".")+1:]
			key = strings.ReplaceAll(strings.TrimLeft(strings.ToLower(key), "-"), "-", "_")
			continue
		}
		switch key {
		case "bin_dir", "bin_dirs", "cni_bin_dir", "cni_path", "cni_plugin_dir", "cni_plugin_dirs", "plugin_dirs":
			s.binDirs = addPaths(s.binDirs, strings.FieldsFunc(word, func(r rune) bool { return r == ':' || r == ',' })...)
		case "conf_dir", "cni_conf_dir", "cni_config_dir", "cni_netconfpath", "network_dir", "network_config_dir":
			s.confDirs = addPaths(s.confDirs, word)
		case "data_dir", "d", "k3s_data_dir", "rke2_data_dir":
			s.dataDirs = addPaths(s.dataDirs, word)
		case "imports", "config", "c", "config_dir":
			s.readFiles(word)
		}
	}
}
