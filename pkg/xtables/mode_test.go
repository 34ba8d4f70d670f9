package xtables

import (
	"errors"
	"testing"
)

func TestAClueDecidesOnlyIfExactlyOneSideHasIt(t *testing.T) {
	found, absent, unreadable := lookup{found: true}, lookup{}, lookup{err: errors.New("no entry")}
	for _, row := range []struct {
		legacy, nft lookup
		want        Decision
	}{
		{found, absent, Decision{Legacy, "only legacy holds rules"}},
		{absent, found, Decision{NFT, "only nft holds rules"}},
		{unreadable, found, Decision{NFT, "nft holds rules, and the other mode is unreadable: no entry"}},
		{found, unreadable, Decision{Legacy, "legacy holds rules, and the other mode is unreadable: no entry"}},
		{found, found, Decision{}},
		{absent, absent, Decision{}},
		{unreadable, absent, Decision{}},
	} {
		if got, decided := decideBy("rules", row.legacy, row.nft); got != row.want || decided != (row.want != Decision{}) {
			t.Errorf("%+v against %+v: got %+v, %t", row.legacy, row.nft, got, decided)
		}
	}
}
