package config

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func manual(t *testing.T) string {
	t.Helper()
	text, err := os.ReadFile("../../../../docs/configuration.md")
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestManualHasARowForEveryKey(t *testing.T) {
	text := manual(t)
	for _, key := range Keys() {
		if !regexp.MustCompile("(?m)^\\| [^|]*`" + regexp.QuoteMeta(key) + "`").MatchString(text) {
			t.Errorf("no row for %s", key)
		}
	}
}

func TestManualsDefaultsAreTheRealOnes(t *testing.T) {
	var members []string
	for _, row := range regexp.MustCompile("(?m)^\\| `(\\w+)` \\| `([^`]+)` \\|").FindAllStringSubmatch(manual(t), -1) {
		if !slices.Contains(Keys(), row[1]) {
			t.Errorf("%s is no key", row[1])
		}
		members = append(members, fmt.Sprintf("%q: %s", row[1], row[2]))
	}
	documented := request(t, strings.Join(members, ", "))
	expect(t, "keys with a default", len(members), nil, 9)

	settings, err := documented.Settings()
	expect(t, "settings", settings, err, Defaults())
	options, err := documented.Options()
	usual, _ := request(t, "").Options()
	expect(t, "options", options, err, usual)
}

func TestManualNamesEveryKeywordThatConditionsMayNotHave(t *testing.T) {
	text := manual(t)
	for _, keyword := range nftActions {
		if !strings.Contains(text, "`"+keyword+"`") {
			t.Errorf("no %s", keyword)
		}
	}
}
