// Package docs keeps the manual true to the product.
package docs

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

func glob(t *testing.T, patterns ...string) (paths []string) {
	t.Helper()
	for _, pattern := range patterns {
		found, _ := filepath.Glob(filepath.Join(testbed.Checkout(), pattern))
		if found == nil {
			t.Fatalf("no file matches %s", pattern)
		}
		paths = append(paths, found...)
	}
	return paths
}

func read(t *testing.T, paths ...string) (text string) {
	t.Helper()
	for _, path := range paths {
		content, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		text += string(content)
	}
	return text
}

// captured returns the first group of each match.
func captured(pattern, text string) (groups []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		groups = append(groups, match[1])
	}
	return groups
}

func findingCodes(t *testing.T) []string {
	return captured(`Code = "(.+)"`, read(t, glob(t, "plugins/internal/ops/doctor/finding.go")...))
}

func verdictCodes(t *testing.T) []string {
	return captured(`Code = "(.+)"`, read(t, glob(t, "plugins/internal/ops/explain/verdict.go")...))
}

func TestEveryVerdictHasATestThatCausesIt(t *testing.T) {
	tested := captured(`(?:says\(|blames\(|code: +)"([a-z-]+)"`, read(t, glob(t, "integration/explain/*_test.go")...))
	for _, code := range verdictCodes(t) {
		if !slices.Contains(tested, code) {
			t.Errorf("no test causes %s", code)
		}
	}
}

func TestTroubleshootingHasEveryVerdictCauseAndFindingAndNoOther(t *testing.T) {
	want := append(verdictCodes(t), findingCodes(t)...)
	for _, kind := range cause.Kinds() {
		want = append(want, string(kind))
	}
	got := captured("(?m)^\\| `([a-z-]+)` \\|", read(t, glob(t, "docs/troubleshooting.md")...))
	if slices.Sort(want); !slices.Equal(slices.Sorted(slices.Values(got)), want) {
		t.Errorf("got rows for %q, want %q", got, want)
	}
}

func TestEveryFindingHasATestThatCausesIt(t *testing.T) {
	tested := captured(`"(?:error|warning)", "([a-z-]+)"`, read(t, glob(t, "integration/operating/*_test.go")...))
	for _, code := range findingCodes(t) {
		if !slices.Contains(tested, code) {
			t.Errorf("no test causes %s", code)
		}
	}
}

func TestLinksLeadSomewhere(t *testing.T) {
	for _, page := range glob(t, "*.md", "docs/*.md") {
		for _, link := range captured(`\]\(([^):]+)\)`, read(t, page)) {
			file, anchor, _ := strings.Cut(link, "#")
			target := page
			if file != "" {
				target = filepath.Join(filepath.Dir(page), file)
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", page, err)
			} else if anchor != "" && !slices.Contains(anchorsIn(read(t, target)), anchor) {
				t.Errorf("%s: %s has no such heading", page, link)
			}
		}
	}
}

func anchorsIn(page string) (anchors []string) {
	for _, heading := range captured(`(?m)^#+ (.+)`, page) {
		anchors = append(anchors, regexp.MustCompile(`[^\w-]`).ReplaceAllString(strings.ReplaceAll(strings.ToLower(heading), " ", "-"), ""))
	}
	return anchors
}

func TestTheRulesShownAreTheKernels(t *testing.T) {
	page := read(t, glob(t, "docs/how-it-works.md")...)
	goldens := read(t, glob(t, "integration/forwarding/testdata/golden/one-port.*")...)
	listings := captured("(?s)```rules\n(.*?)```", page)
	if len(listings) != 2 {
		t.Fatalf("got %d listings, want one for each back end", len(listings))
	}
	for line := range strings.Lines(strings.Join(listings, "")) {
		if !strings.Contains(goldens, strings.TrimSpace(line)+"\n") {
			t.Errorf("not in a golden: %s", line)
		}
	}
}

func TestTheDemoTellsItsStory(t *testing.T) {
	demo := exec.CommandContext(t.Context(), "flock", ".", "make", "--silent", "demo")
	demo.Dir = testbed.Checkout()
	out, err := demo.CombinedOutput()
	story := regexp.MustCompile(`(?s)hello from the pod.*Verdict: dropped.*-j REJECT.*failed \(delete\).*--dports 8080.*libxtables.*No host port is mapped`)
	if err != nil || !story.Match(out) {
		t.Errorf("make demo: %v\n%s", err, out)
	}
}
