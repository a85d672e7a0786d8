package rules

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

const giveConfiguration = "Give --encryption-provider-config."

// readable is the third rule. One value that an apiserver cannot read keeps it from listing the whole resource.
func (j *Judge) readable(d *draft) string {
	if d.Past.Encrypted() || d.Live.Encrypted() {
		return cmp.Or(j.encrypted(d), j.keyInUse(d.Resource, d.Past.Key))
	}
	if !d.Write.Readable() {
		if j.Catalog[d.Resource.Name].Kind == "" {
			// Clients of the etcd endpoint keep values of their own.
			return ""
		}
		return "Its value then is not an object that an apiserver could read."
	}
	key := d.Past.Key
	if j.Decrypts {
		key = j.cluster.CurrentKey(d.Resource)
	}
	return cmp.Or(j.keyInUse(d.Resource, key), j.versionInUse(d.Resource, d.Write), servesItsObjects(d))
}

// encrypted lets a value be written unread only for Secrets and ConfigMaps, which have no status and only one version.
func (j *Judge) encrypted(d *draft) string {
	switch plugin, _ := stored.PluginOf(d.Past.Key); {
	case j.OtherCluster && !j.Decrypts:
		// Even a key of the same name may be another one there.
		d.Write = nil
		return "It is encrypted, and comes from another cluster. " + giveConfiguration
	case j.OtherCluster && d.Past.Encrypted():
		d.Write = nil
		return "It comes from another cluster, and the encryption configuration cannot decrypt it here. Read it with `spannerstore get --from`, and apply it with kubectl."
	case j.Decrypts && d.Past.Encrypted() && plugin != "":
		return fmt.Sprintf("The encryption configuration cannot decrypt it. It needs a KMS plugin that still has the key %s.", d.Past.Key)
	case j.Decrypts && d.Past.Encrypted():
		return fmt.Sprintf("The encryption configuration cannot decrypt it. Add the key %s to a copy of the file, after the current one.", d.Past.Key)
	case j.Decrypts:
		return fmt.Sprintf("The encryption configuration cannot decrypt its present value, which is under %s. Give the file that the apiservers use.", d.Live.Key)
	case d.Live != nil && d.Live.Key != d.Past.Key:
		return fmt.Sprintf("It was %s and is now %s, so its contents cannot be compared. %s", under(d.Past.Key), under(d.Live.Key), giveConfiguration)
	case d.Resource != stored.Secrets && d.Resource != stored.ConfigMaps:
		return "It is encrypted, so what the cluster has done to it cannot be kept. " + giveConfiguration
	}
	return ""
}

func under(key string) string {
	if key == "" {
		return "unencrypted"
	}
	return "under the key " + key
}

// keyInUse takes a live object under the same key as the proof that the apiservers still have it.
// Where the resource has no objects left, it is enough that none has started with another configuration.
// That is not enough for a KMS plugin, which changes its keys while the apiservers run.
func (j *Judge) keyInUse(resource stored.Resource, key string) string {
	use := j.usageOf(form{resource: resource, key: key})
	plugin, id := stored.PluginOf(key)
	switch {
	case plugin != "" && id == "" && !j.Decrypts:
		return fmt.Sprintf("It was encrypted by %s, which does not say with which key, so the apiservers may be unable to read it. %s", plugin, giveConfiguration)
	case use == inUse, use == noObjects && (key == "" || j.Decrypts || plugin == "" && !j.cluster.Reconfigured()):
		return ""
	case j.Decrypts:
		return fmt.Sprintf("The encryption configuration would write it %s, and reads no live object among %s that is. "+
			"Give the file that the apiservers use; if this is it, write one such object with kubectl first.", under(key), resource.Name)
	default:
		return fmt.Sprintf("It was %s, and no live object among %s is, so the apiservers may be unable to read it. %s", under(key), resource.Name, giveConfiguration)
	}
}

func (j *Judge) versionInUse(resource stored.Resource, object *stored.Object) string {
	version := object.Meta().APIVersion
	if defined := j.definitionOf(resource); defined != nil {
		if defined.reads(version) {
			return ""
		}
	} else if j.usageOf(form{resource: resource, version: version}) != notInUse {
		return ""
	}
	return fmt.Sprintf("It was stored as %s, in which %s are no longer stored. Take it from `spannerstore get --at`, convert it, and apply it with kubectl.", version, resource.Name)
}

// servesItsObjects objects if a definition would lose a version in which its objects are stored.
func servesItsObjects(d *draft) string {
	if d.Resource != stored.CustomResourceDefinitions || d.Live == nil {
		return ""
	}
	past, live := parseDefinition(d.Write), parseDefinition(d.Live)
	for _, version := range live.stored {
		if !slices.Contains(past.versions, version) {
			return fmt.Sprintf("It did not have %s then, in which its objects may be stored now.", version)
		}
	}
	if len(live.stored) > 0 && !slices.Contains(live.stored, past.storage) {
		return fmt.Sprintf("It stored objects as %s then, and they have been migrated since.", past.storage)
	}
	return ""
}

// form is a way in which a resource's objects can be stored: in a version if that is set, and otherwise under a key or none.
type form struct {
	resource     stored.Resource
	key, version string
}

type usage int

const (
	noObjects usage = iota
	notInUse
	inUse
)

func (j *Judge) usageOf(f form) usage {
	use, known := j.forms[f]
	if known {
		return use
	}
	for _, object := range j.cluster.Live(f.resource.Path + "/") {
		if f.version != "" && !object.Readable() {
			continue
		}
		use = notInUse
		if f.version == "" && j.provesKey(object, f.key) || f.version != "" && object.Meta().APIVersion == f.version {
			use = inUse
			break
		}
	}
	j.forms[f] = use
	return use
}

// provesKey reports whether a live object shows that the apiservers can read what is written under a key.
func (j *Judge) provesKey(live *stored.Object, key string) bool {
	if !j.Decrypts {
		return live.Key == key
	}
	// A configuration that cannot decrypt the object has another secret under the key's name.
	// A plugin that can is the apiservers' own, even if they have written nothing under its latest key yet.
	plugin, _ := stored.PluginOf(key)
	livePlugin, _ := stored.PluginOf(live.Key)
	return !live.Encrypted() && (live.Key == key || plugin != "" && plugin == livePlugin)
}

// definition is what a CustomResourceDefinition says of versions, each with its group.
type definition struct {
	versions, stored []string
	storage          string
	// relabels means that its versions differ only in name, so that no webhook converts them.
	relabels bool
}

func parseDefinition(object *stored.Object) *definition {
	group := object.Text("spec", "group")
	d := &definition{relabels: object.Text("spec", "conversion", "strategy") != "Webhook"}
	for _, version := range stored.Items(object.Fields(), "spec", "versions") {
		name := fmt.Sprint(group, "/", version["name"])
		d.versions = append(d.versions, name)
		if version["storage"] == true {
			d.storage = name
		}
	}
	for _, version := range object.List("status", "storedVersions") {
		d.stored = append(d.stored, fmt.Sprint(group, "/", version))
	}
	return d
}

// reads reports whether an object may be stored in a version. One that a migration has emptied may be removed at any time.
func (d *definition) reads(version string) bool {
	return version == d.storage || slices.Contains(d.versions, version) && slices.Contains(d.stored, version)
}

// definitionOf returns a resource's definition as the restore leaves it, or nil.
func (j *Judge) definitionOf(resource stored.Resource) *definition {
	defined, known := j.definitions[resource]
	if known || j.Catalog[resource.Name].BuiltIn {
		return defined
	}
	object := j.objectAfter(stored.Location{Resource: stored.CustomResourceDefinitions, Name: resource.Name})
	if len(object.List("spec", "versions")) > 0 {
		defined = parseDefinition(object)
	}
	j.definitions[resource] = defined
	return defined
}

// converted returns a custom resource in the version that it is stored in today, where no webhook is needed for that.
func (j *Judge) converted(c Case, object *stored.Object) *stored.Object {
	defined := j.definitionOf(c.Resource)
	if object == nil || defined == nil || !defined.relabels {
		return object
	}
	version := cmp.Or(c.Live, c.Past).Meta().APIVersion
	if !defined.reads(version) {
		version = defined.storage
	}
	if version == object.Meta().APIVersion {
		return object
	}
	relabelled, _ := object.With(version, "apiVersion") // What cannot be edited stays as it is, for versionInUse to refuse.
	return cmp.Or(relabelled, object)
}
