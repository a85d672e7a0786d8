package main

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/storage/names"
)

// installNotes is ordinary k8s.io/apiserver code: nothing here knows of Spanner.
func installNotes(s *server.GenericAPIServer, storage generic.RESTOptionsGetter) error {
	resource := groupVersion.WithResource("notes").GroupResource()
	rules := strategy{ObjectTyper: scheme, NameGenerator: names.SimpleNameGenerator}
	store := &registry.Store{
		NewFunc:                   func() runtime.Object { return &Note{} },
		NewListFunc:               func() runtime.Object { return &NoteList{} },
		DefaultQualifiedResource:  resource,
		SingularQualifiedResource: groupVersion.WithResource("note").GroupResource(),
		TableConvertor:            rest.NewDefaultTableConvertor(resource),
		CreateStrategy:            rules,
		UpdateStrategy:            rules,
		DeleteStrategy:            rules,
	}
	if err := store.CompleteWithOptions(&generic.StoreOptions{RESTOptions: storage}); err != nil {
		return err
	}
	group := server.NewDefaultAPIGroupInfo(groupVersion.Group, scheme, metav1.ParameterCodec, codecs)
	group.PrioritizedVersions = append(group.PrioritizedVersions[:0], groupVersion)
	group.VersionedResourcesStorageMap[groupVersion.Version] = map[string]rest.Storage{resource.Resource: store}
	return s.InstallAPIGroup(&group)
}

// strategy accepts every Note with valid metadata.
type strategy struct {
	runtime.ObjectTyper
	names.NameGenerator
}

func (strategy) NamespaceScoped() bool                                     { return false }
func (strategy) Canonicalize(runtime.Object)                               {}
func (strategy) PrepareForCreate(context.Context, runtime.Object)          {}
func (strategy) Validate(context.Context, runtime.Object) field.ErrorList  { return nil }
func (strategy) WarningsOnCreate(context.Context, runtime.Object) []string { return nil }

func (strategy) AllowCreateOnUpdate(context.Context) bool                              { return false }
func (strategy) AllowUnconditionalUpdate(context.Context) bool                         { return false }
func (strategy) PrepareForUpdate(_ context.Context, _, _ runtime.Object)               {}
func (strategy) ValidateUpdate(_ context.Context, _, _ runtime.Object) field.ErrorList { return nil }
func (strategy) WarningsOnUpdate(_ context.Context, _, _ runtime.Object) []string      { return nil }
