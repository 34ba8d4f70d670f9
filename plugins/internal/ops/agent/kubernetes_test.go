package agent

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"
)

type answer struct {
	status int
	body   string
}

func refusal(status int) answer {
	return answer{status, fmt.Sprintf(`{"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": %d}`, status)}
}

func TestOnlyADeletedDaemonSetCountsAsDeleted(t *testing.T) {
	var (
		present      = answer{http.StatusOK, `{"metadata": {}}`}
		terminating  = answer{http.StatusOK, `{"metadata": {"deletionTimestamp": "2026-01-02T03:04:05Z"}}`}
		absent       = refusal(http.StatusNotFound)
		unauthorized = refusal(http.StatusUnauthorized)
		forbidden    = refusal(http.StatusForbidden)
		unreachable  = answer{}
	)
	// The last answer of each list is repeated.
	for name, c := range map[string]struct {
		atStart, atStop []answer
		want            bool
	}{
		"an upgrade or an eviction":            {[]answer{present}, []answer{present}, false},
		"the DaemonSet alone is deleted":       {[]answer{present}, []answer{absent}, true},
		"it is deleted in the foreground":      {[]answer{present}, []answer{terminating}, true},
		"its account is deleted with it":       {[]answer{present}, []answer{unauthorized}, true},
		"the server still remembers the token": {[]answer{present}, []answer{forbidden, unauthorized}, true},
		"the server was late at the start":     {[]answer{unreachable, forbidden, present}, []answer{absent}, true},
		"only the role is gone":                {[]answer{present}, []answer{forbidden}, false},
		"the token is refused once":            {[]answer{present}, []answer{unauthorized, present}, false},
		"the token was never good":             {[]answer{unauthorized}, []answer{unauthorized}, false},
		"the name was always wrong":            {[]answer{absent}, []answer{absent}, false},
		"the server is unreachable":            {[]answer{present}, []answer{unreachable}, false},
		"the server fails":                     {[]answer{present}, []answer{refusal(http.StatusInternalServerError)}, false},
		"a proxy has no such page":             {[]answer{present}, []answer{{http.StatusNotFound, "no route"}}, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			answers := c.atStart
			client := apiServer(func(request *http.Request) (int, string) {
				if request.URL.Path != "/apis/apps/v1/namespaces/system/daemonsets/ports" {
					t.Errorf("asked for %s", request.URL)
				}
				next := answers[0]
				answers = answers[min(1, len(answers)-1):]
				return next.status, next.body
			}).client(t)
			d := daemonSet{agent: &agent{options: options{daemonSetName: "system/ports"}, log: quietLog()}, client: client}
			running, stop := context.WithTimeout(t.Context(), time.Minute)
			defer stop()
			d.find(running)

			answers = c.atStop
			if got := d.isDeleted(t.Context()); got != c.want {
				t.Errorf("%s: got %t", name, got)
			}
		})
	}
}

func TestOnlyStuckWorkEndsTheAgent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, fail := context.WithCancelCause(t.Context())
		a := agent{fail: fail}
		_, done := a.limitWork(ctx)
		done()
		time.Sleep(time.Hour)
		if err := context.Cause(ctx); err != nil {
			t.Errorf("an idle agent ended with %v", err)
		}
		a.limitWork(ctx)
		time.Sleep(time.Hour)
		if err := context.Cause(ctx); !errors.Is(err, errStuck) {
			t.Errorf("a stuck agent ended with %v", err)
		}
	})
}
