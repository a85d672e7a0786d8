package history

import (
	"encoding/json"
	"slices"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// restoreNote is what a restore writes after each batch. Its objects cannot say who wrote them, as they get back their old managedFields.
// Each note replaces the last, and the change stream has them all. Its JSON is part of the stored format.
type restoreNote struct {
	// Restore is the revision before the restore's first write, and so tells it from others.
	Restore revision.Revision `json:"restore"`
	// Commits has the first revision of each of the batch's commits.
	Commits []revision.Revision `json:"commits"`
}

// NoteOfRestore returns the write which says that a restore made some others.
func NoteOfRestore(restore revision.Revision, results []table.Result) table.Write {
	note := restoreNote{Restore: restore}
	for _, result := range results {
		if result.Applied && !slices.Contains(note.Commits, result.Revision.Commit()) {
			note.Commits = append(note.Commits, result.Revision.Commit())
		}
	}
	value, _ := json.Marshal(note) // It has only numbers.
	return table.Write{Key: table.RestoreKey, Expect: table.AnyRevision, Value: value}
}

// restores has the restore that made a commit, by the commit's first revision.
type restores map[revision.Revision]revision.Revision

func (r restores) add(value []byte) {
	var note restoreNote
	if json.Unmarshal(value, &note) != nil {
		return
	}
	for _, commit := range note.Commits {
		r[commit] = note.Restore
	}
}
