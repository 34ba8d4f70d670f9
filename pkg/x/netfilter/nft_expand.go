package netfilter

import (
	"context"

	"golang.org/x/sys/unix"
)

// lookup is a verdict map, or a set of conntrack states, and what is looked up in it.
type lookup struct {
	set string
	key field
}

// Expand turns a rule with a verdict map, or with a set of conntrack states, into
// one rule for each element. Any other rule stays as it is.
func (t NFT) Expand(ctx context.Context, r Rule) (rules []Rule, err error) {
	if r.Native == nil || r.Native.lookup.set == "" {
		return []Rule{r}, nil
	}
	request := t.Request(unix.NFT_MSG_GETSETELEM, Text(unix.NFTA_SET_ELEM_LIST_SET, r.Native.lookup.set))
	err = t.dump(ctx, request, func() { rules = nil }, func(item Attributes, interrupted bool) bool {
		for _, element := range item.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			one := r
			if verdict := element.Get(unix.NFTA_SET_ELEM_DATA).Get(unix.NFTA_DATA_VERDICT); verdict != nil {
				one.decide(verdict)
			}
			if r.Native.lookup.key == fieldState {
				one.States = statesIn(info(element.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE)).u32(0))
			}
			rules = append(rules, one)
		}
		return !interrupted
	})
	return rules, err
}
