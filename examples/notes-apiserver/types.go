package main

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/endpoints/openapi"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/kube-openapi/pkg/common"
	"k8s.io/kube-openapi/pkg/validation/spec"
)

// Note is a named piece of text.
type Note struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`

	Text string `json:"text,omitempty"`
}

// NoteList is a list of Notes.
type NoteList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`

	Items []Note `json:"items"`
}

// OpenAPIModelName names the schema that describeNotes defines.
func (Note) OpenAPIModelName() string { return "com.example.notes.v1.Note" }

// DeepCopyObject implements runtime.Object.
func (n *Note) DeepCopyObject() runtime.Object {
	return &Note{TypeMeta: n.TypeMeta, ObjectMeta: *n.DeepCopy(), Text: n.Text}
}

// DeepCopyObject implements runtime.Object.
func (l *NoteList) DeepCopyObject() runtime.Object {
	list := &NoteList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy(), Items: make([]Note, len(l.Items))}
	for i := range l.Items {
		list.Items[i] = *l.Items[i].DeepCopyObject().(*Note)
	}
	return list
}

var (
	groupVersion = schema.GroupVersion{Group: "notes.example.com", Version: "v1"}
	scheme       = newScheme()
	codecs       = serializer.NewCodecFactory(scheme)
)

func newScheme() *runtime.Scheme {
	s := runtime.NewScheme()
	// With one version, the served types double as the internal ones.
	s.AddKnownTypes(groupVersion, &Note{}, &NoteList{})
	s.AddKnownTypes(schema.GroupVersion{Group: groupVersion.Group, Version: runtime.APIVersionInternal}, &Note{}, &NoteList{})
	metav1.AddToGroupVersion(s, groupVersion)
	metav1.AddToGroupVersion(s, metav1.Unversioned)
	s.AddUnversionedTypes(metav1.Unversioned, &metav1.Status{}, &metav1.APIGroupList{}, &metav1.APIGroup{}, &metav1.APIResourceList{})
	return s
}

// describeNotes gives the server the least schema that field management needs.
// A real server generates its schemas with openapi-gen, and publishes them.
func describeNotes(config *server.Config) {
	anyFields := spec.Schema{SchemaProps: spec.SchemaProps{Type: []string{"object"}}}
	anyFields.AddExtension("x-kubernetes-preserve-unknown-fields", true)
	definitions := func(common.ReferenceCallback) map[string]common.OpenAPIDefinition {
		return map[string]common.OpenAPIDefinition{Note{}.OpenAPIModelName(): {Schema: anyFields}}
	}
	config.OpenAPIV3Config = server.DefaultOpenAPIV3Config(definitions, openapi.NewDefinitionNamer(scheme))
	config.SkipOpenAPIInstallation = true
}
