package explain

import (
	"encoding/json"
	"fmt"
	"strings"
)

// Code is the stable name of a verdict.
type Code string

// The codes.
const (
	OK             Code = "ok"
	NoMapping      Code = "no-mapping"
	RulesMissing   Code = "rules-missing"
	Shadowed       Code = "shadowed"
	Diverted       Code = "diverted"
	Dropped        Code = "dropped"
	ForwardingOff  Code = "forwarding-off"
	AddressMissing Code = "address-missing"
	Unreachable    Code = "unreachable"
	NotListening   Code = "not-listening"
	NoPacket       Code = "no-packet"
	Unknown        Code = "unknown"
)

// Verdict says why a port works or does not.
type Verdict struct {
	Code Code
	// Summary is the evidence in words, and Rules are the rules that it speaks of.
	Summary string
	Rules   []string
	Remedy  Remedy
}

// Evidence is the summary and the rules in one text.
func (v Verdict) Evidence() string { return withList(v.Summary, v.Rules) }

// MarshalJSON gives the evidence and the remedy as texts, and their rules and commands once more as lists.
func (v Verdict) MarshalJSON() ([]byte, error) {
	return json.Marshal(struct {
		Code     Code     `json:"code"`
		Evidence string   `json:"evidence"`
		Remedy   string   `json:"remedy"`
		Rules    []string `json:"rules,omitempty"`
		Commands []string `json:"commands,omitempty"`
	}{v.Code, v.Evidence(), v.Remedy.String(), v.Rules, v.Remedy.Commands})
}

// Remedy is what to do. If there are commands, the advice leads up to them.
type Remedy struct {
	Advice   string
	Commands []string
}

func (r Remedy) String() string { return withList(r.Advice, r.Commands) }

func withList(text string, items []string) string {
	if len(items) == 0 {
		return text
	}
	return text + ": `" + strings.Join(items, "`, `") + "`"
}

func verdictf(code Code, format string, args ...any) *Verdict {
	return &Verdict{Code: code, Summary: fmt.Sprintf(format, args...)}
}

func (v *Verdict) advise(advice string, commands ...string) *Verdict {
	v.Remedy = Remedy{advice, commands}
	return v
}

// Status is how a step went.
type Status string

// The statuses. A note is worth knowing, and is not the cause.
const (
	Pass Status = "ok"
	Note Status = "note"
	Fail Status = "fail"
)

// Step is one place on the way from the node's address to the pod's socket.
type Step struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	Detail string `json:"detail"`

	// Verdict is set if the step failed, and for a note of a fault that stops only some clients.
	Verdict *Verdict `json:"-"`
	// certain is true of a failure that no trace could disprove.
	certain bool
}

func pass(name, detail string) Step { return Step{Name: name, Status: Pass, Detail: detail} }

func note(name, detail string) Step { return Step{Name: name, Status: Note, Detail: detail} }

// suspect is a failure that may spare the client who is traced.
func suspect(name, detail string, verdict *Verdict) Step {
	return Step{Name: name, Status: Fail, Detail: detail, Verdict: verdict}
}

func fail(name, detail string, verdict *Verdict) Step {
	return Step{Name: name, Status: Fail, Detail: detail, Verdict: verdict, certain: true}
}

// shellWord quotes a name that anybody may have chosen, for a command that root will paste.
func shellWord(word string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./:=@,+"
	if word != "" && strings.Trim(word, plain) == "" {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
