package netfilter

import (
	"testing"
)

func TestAttributesAreReadAsTheyWereWritten(t *testing.T) {
	a := marshal(Text(1, "odd!"), Nested(2, Uint32(1, 0x01020304)), Uint64(3, 1<<40), Text(1, "second"))

	if a.Get(1).Text() != "odd!" || a.Get(2).Get(1).Number() != 0x01020304 || a.Get(3).Number() != 1<<40 || len(a)%4 != 0 {
		t.Errorf("misread %v", a)
	}
	if absent := a.Get(9); absent != nil || absent.Get(1).Number() != 0 || absent.Text() != "" {
		t.Errorf("an absent attribute is %v", absent)
	}
}

func TestAttributeThatIsCutShortIsAbsent(t *testing.T) {
	whole := marshal(Uint32(1, 7), Uint32(2, 8))
	for length := range len(whole) {
		if cut := whole[:length]; cut.Get(2) != nil || (cut.Get(1) != nil) != (length >= 8) {
			t.Errorf("misread the first %d bytes", length)
		}
	}
}
