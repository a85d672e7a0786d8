package cli

import (
	"cmp"
	"maps"

	"k8s.io/apimachinery/pkg/util/sets"
)

// This file is the model that TestRandomLives holds the product to. It is written from the
// manual. Every value is written once, so a set of values stands for a tenant's keys.

// life is all that a tenant has held between two beginnings.
type life struct{ values sets.Set[string] }

// modelTenant is a name. Its methods return what follows a command that succeeds, and whether the command may succeed at all.
type modelTenant struct {
	// known means that it has a record.
	known, ownKeys bool
	// access and grant are empty while they withhold nothing. quota is the one of writes, where zero is the default.
	access, grant string
	quota         int64

	dropped bool
	// byManager means that a manager has dropped it. undo is nil unless `restore` can bring it back with no --at.
	byManager bool
	undo      sets.Set[string]

	values sets.Set[string]
	life   *life
}

func newModelTenant() modelTenant { return modelTenant{}.beginning() }

func (m modelTenant) reads() bool  { return !m.dropped && m.access != "suspended" && m.grant == "" }
func (m modelTenant) writes() bool { return m.reads() && m.access == "" }
func (m modelTenant) isUser() bool { return m.known && !m.dropped && m.grant != "removed" }

// listed is what `tenant ls` says, and is zero if it says nothing.
func (m modelTenant) listed(name string) (listed settingsReport) {
	if !m.known || m.dropped && m.grant == "removed" {
		return listed
	}
	listed.Name, listed.OwnKeys, listed.Quota.WritesPerSecond = name, m.ownKeys, m.quota
	listed.State = cmp.Or(m.access, m.grant, "serving")
	if m.dropped {
		listed.State = "dropped"
	}
	return listed
}

func (m modelTenant) beginning() modelTenant {
	m.dropped, m.byManager, m.undo = false, false, nil
	m.values, m.life = sets.New[string](), &life{sets.New[string]()}
	return m
}

func (m modelTenant) holding(values sets.Set[string]) modelTenant {
	m.known, m.values = true, values
	maps.Copy(m.life.values, values)
	return m
}

func (m modelTenant) set(access string, quota int64) (modelTenant, bool) {
	m.known, m.access, m.quota = true, access, quota
	return m, true
}

func (m modelTenant) add(ownKeys bool) (modelTenant, bool) {
	plain := m.access == "" && m.quota == 0
	allowed := m.dropped || plain && (m.ownKeys == ownKeys || ownKeys && len(m.values) == 0)
	if m.dropped || m.grant == "removed" {
		m.grant = ""
	}
	if m.dropped {
		m = m.beginning()
	}
	m.known, m.ownKeys, m.access, m.quota = true, ownKeys, "", 0
	return m, allowed
}

func (m modelTenant) drop() (modelTenant, bool) {
	allowed := m.known && !m.dropped
	m.dropped, m.undo, m.values = true, m.values, sets.New[string]()
	return m, allowed
}

func (m modelTenant) open() (modelTenant, bool) {
	if m.dropped {
		return m.beginning(), true
	}
	return m, m.known
}

func (m modelTenant) undoDrop() (modelTenant, bool) {
	allowed := m.undo != nil
	m.dropped, m.values, m.undo = false, m.undo, nil
	return m, allowed
}

// takingSettings is what an import does with those that a file has for the same name.
func (m modelTenant) takingSettings(saved modelTenant) modelTenant {
	if !m.known {
		m.ownKeys, m.grant = saved.ownKeys, saved.grant
	}
	if m.access != "suspended" {
		m.access = cmp.Or(saved.access, m.access)
	}
	m.known, m.quota = true, cmp.Or(m.quota, saved.quota)
	return m
}

func (m modelTenant) importing(source modelTenant, sameName bool) (modelTenant, bool) {
	if len(m.values) > 0 {
		return m, m.values.Equal(source.values)
	}
	allowed := len(source.values) > 0 && (m.known || sameName)
	if sameName {
		m = m.takingSettings(source)
	}
	return m.beginning().holding(source.values), allowed
}

// aborted follows an import that would have ended in imported.
func (m modelTenant) aborted(imported modelTenant) modelTenant {
	imported = imported.beginning()
	imported.dropped = m.dropped
	return imported
}

func (m modelTenant) cloneOf(original modelTenant) (modelTenant, bool) {
	allowed := len(original.values) > 0 && len(m.values) == 0 && !m.dropped && (m.ownKeys || !m.known)
	if !m.known {
		m.ownKeys, m.quota = true, original.quota
	}
	return m.beginning().holding(original.values), allowed
}

func (m modelTenant) userAdd() (modelTenant, bool) {
	allowed := !m.isUser() && (!m.dropped || m.byManager)
	if m.dropped {
		m = m.beginning()
	}
	m.known, m.grant = true, "ungranted"
	return m, allowed
}

func (m modelTenant) granted(grant string) (modelTenant, bool) {
	allowed := m.isUser() && (grant != "ungranted" || m.grant == "")
	m.grant = grant
	if grant == "removed" && len(m.values) == 0 {
		m.dropped, m.byManager = true, true
	}
	return m, allowed
}
