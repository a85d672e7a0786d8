package engine

// mostRevisionBytes covers 20 s of a cluster that makes 13,000 writes a second.
const mostRevisionBytes = 32 << 10

// RevisionSet is some of an etcd's latest revisions, which are consecutive, with a bit for each. It forgets the older ones.
type RevisionSet struct {
	// First is the revision of the lowest bit in Bits, and a multiple of eight.
	First int64  `json:"first,string"`
	Bits  []byte `json:"bits"`
}

// Add notes a revision, unless that is older than all which are kept.
func (s *RevisionSet) Add(revision int64) {
	// Writes are answered out of order, so a new set leaves some room below.
	if len(s.Bits) == 0 || revision-s.First >= 2*8*mostRevisionBytes {
		s.First, s.Bits = max(revision/8-128, 0)*8, nil
	}
	if revision < s.First {
		return
	}
	offset := revision - s.First
	if missing := int(offset/8) + 1 - len(s.Bits); missing > 0 {
		s.Bits = append(s.Bits, make([]byte, missing)...)
	}
	s.Bits[offset/8] |= 1 << (offset % 8)
	if surplus := len(s.Bits) - mostRevisionBytes; surplus > 0 {
		s.First, s.Bits = s.First+8*int64(surplus), s.Bits[surplus:]
	}
}

// Has reports whether a revision has been added, and not forgotten.
func (s RevisionSet) Has(revision int64) bool {
	offset := revision - s.First
	return offset >= 0 && offset/8 < int64(len(s.Bits)) && s.Bits[offset/8]&(1<<(offset%8)) != 0
}
