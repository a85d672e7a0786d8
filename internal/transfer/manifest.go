package transfer

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdfile"
	"github.com/spannerstore/spannerstore/internal/revision"
)

// manifest is what an export contains beside its keys. Its JSON is part of the export's format.
type manifest struct {
	// Exported is the stored prefix that was exported, and Named is what stands for it in the file's keys.
	Exported string `json:"exported"`
	Named    string `json:"named"`
	// At is the moment that was exported. An earlier release left it out.
	At revision.Revision `json:"at,string,omitzero"`
	// Records are those of the tenants and the clusters that overlap it.
	Records []engine.Saved `json:"records"`

	// ours means that the source is an export, and present that it has the fields above.
	ours, present bool
}

func encodeManifest(target *engine.Inspection, keys selection) []byte {
	m := manifest{Exported: keys.from, Named: keys.to, At: target.ReadAt.Last(), Records: savedRecords(target)}
	text, _ := json.Marshal(m) // It has only numbers and text.
	return text
}

func savedRecords(target *engine.Inspection) (saved []engine.Saved) {
	for _, r := range target.Records() {
		if r.Tenant || r.State != engine.Vacant && r.State != engine.Importing {
			saved = append(saved, r.Saved())
		}
	}
	return saved
}

// readManifest returns one with no records for any source but an export.
func readManifest(source Source) (m manifest, err error) {
	file, isFile := source.(*etcdfile.Reader)
	if !isFile {
		return m, nil
	}
	text, ours := file.Manifest()
	if len(text) > 0 {
		err = json.Unmarshal(text, &m)
	}
	for _, saved := range m.Records {
		err = errors.Join(err, saved.Check())
	}
	if err != nil {
		return m, fmt.Errorf("the export's list of tenants is damaged: %w", err)
	}
	m.ours, m.present = ours, len(text) > 0
	return m, nil
}

// fromEarlierRelease reports whether the source is an export that has no settings.
func (m manifest) fromEarlierRelease() bool { return m.ours && !m.present }

// asStored reports whether the file's keys have the names under which they were stored.
func (m manifest) asStored() bool { return m.Exported == m.Named }

// inFile returns the start of a record's keys in the file.
func (m manifest) inFile(saved engine.Saved) string {
	if rest, within := strings.CutPrefix(saved.Prefix, m.Exported); within {
		return m.Named + rest
	}
	return m.Named
}

// stored returns what a prefix of the file's keys was in the database, or "" if the file does not say.
func (m manifest) stored(inFile string) string {
	if !m.present {
		return ""
	}
	if rest, within := strings.CutPrefix(inFile, m.Named); within {
		return m.Exported + rest
	}
	// Only a part of the cluster was exported.
	return strings.TrimSuffix(m.Exported, strings.TrimPrefix(m.Named, inFile))
}

// tenantAt returns the tenant that had a stored prefix, or nil.
func (m manifest) tenantAt(prefix string) *engine.Saved {
	for i, saved := range m.Records {
		if saved.Tenant && saved.Prefix == prefix {
			return &m.Records[i]
		}
	}
	return nil
}

// soleTenant returns the tenant that had every key of the file, or nil.
func (m manifest) soleTenant() *engine.Saved {
	if len(m.Records) > 0 && strings.HasPrefix(m.Exported, m.Records[0].Prefix) {
		return m.tenantAt(m.Records[0].Prefix)
	}
	return nil
}
