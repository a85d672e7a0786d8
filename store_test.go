package spannerstore

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apiserver/pkg/features"
	suite "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/component-base/featuregate"
)

func TestUpstreamStoreSuite(t *testing.T) { runSuite(t, storeCases) }

var withoutSizes = map[featuregate.Feature]bool{features.SizeBasedListCostEstimate: false}

var storeCases = []suiteCase{
	{name: "CreateWithTTL", on: onBoth, run: plainly(suite.RunTestCreateWithTTL)},
	{name: "CreateWithKeyExist", on: onBoth, run: plainly(suite.RunTestCreateWithKeyExist)},
	{name: "Get", on: onBoth, run: plainly(suite.RunTestGet)},
	{name: "UnconditionalDelete", on: onBoth, run: plainly(suite.RunTestUnconditionalDelete)},
	{name: "ConditionalDelete", on: onBoth, run: plainly(suite.RunTestConditionalDelete)},
	{name: "DeleteWithSuggestion", on: onBoth, run: plainly(suite.RunTestDeleteWithSuggestion)},
	{name: "DeleteWithSuggestionAndConflict", on: onBoth, run: plainly(suite.RunTestDeleteWithSuggestionAndConflict)},
	{name: "DeleteWithConflict", on: onBoth, run: plainly(suite.RunTestDeleteWithConflict)},
	{name: "DeleteWithSuggestionOfDeletedObject", on: onBoth, run: plainly(suite.RunTestDeleteWithSuggestionOfDeletedObject)},
	{name: "ValidateDeletionWithSuggestion", on: onBoth, run: plainly(suite.RunTestValidateDeletionWithSuggestion)},
	{name: "ValidateDeletionWithOnlySuggestionValid", on: onBoth, run: plainly(suite.RunTestValidateDeletionWithOnlySuggestionValid)},
	{name: "PreconditionalDeleteWithSuggestion", on: onBoth, run: plainly(suite.RunTestPreconditionalDeleteWithSuggestion)},
	{name: "PreconditionalDeleteWithOnlySuggestionPass", on: onBoth, run: plainly(suite.RunTestPreconditionalDeleteWithOnlySuggestionPass)},
	{name: "GetListRecursivePrefix", on: onBoth, run: plainly(suite.RunTestGetListRecursivePrefix)},
	{name: "GuaranteedUpdateWithTTL", on: onBoth, run: plainly(suite.RunTestGuaranteedUpdateWithTTL)},
	{name: "GuaranteedUpdateWithConflict", on: onBoth, run: plainly(suite.RunTestGuaranteedUpdateWithConflict)},
	{name: "GuaranteedUpdateWithSuggestionAndConflict", on: onBoth, run: plainly(suite.RunTestGuaranteedUpdateWithSuggestionAndConflict)},
	{name: "ListPaging", on: onBoth, run: plainly(suite.RunTestListPaging)},
	{name: "NamespaceScopedList", on: onBoth, run: plainly(suite.RunTestNamespaceScopedList)},
	{name: "KeySchema", on: onBoth, run: plainly(suite.RunTestKeySchema)},
	{name: "ListResourceVersionMatch", on: onStore, run: transforming(suite.RunTestListResourceVersionMatch)},
	{name: "GuaranteedUpdateChecksStoredData", on: onStore, json: true, run: transforming(suite.RunTestGuaranteedUpdateChecksStoredData)},
	// Upstream runs this one on a store without its handling of corrupt objects.
	{name: "TransformationFailure", on: onStore, gates: withoutCorruptionReports, run: transforming(suite.RunTestTransformationFailure)},
	{name: "Create", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestCreate(ctx, t, f, f.checkStored)
	}},
	{name: "GuaranteedUpdate", on: onStore, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestGuaranteedUpdate(ctx, t, f, f.checkStored)
	}},
	{name: "DeleteWithConflictAndMissingExpectedTransformOrDecodeError", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestDeleteWithConflictAndMissingExpectedTransformOrDecodeError(ctx, t, f, f.failTransformer())
	}},
	{name: "DeleteExpectedTransformOrDecodeError/transformer", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestDeleteExpectedTransformOrDecodeError(ctx, t, f, f.failTransformer())
	}},
	{name: "DeleteExpectedTransformOrDecodeError/codec", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestDeleteExpectedTransformOrDecodeError(ctx, t, f, f.codec.broken.Store)
	}},
	{name: "DeleteWithSuggestionAndMissingExpectedTransformOrDecodeError", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestDeleteWithSuggestionAndMissingExpectedTransformOrDecodeError(ctx, t, f)
	}},
	{name: "List", on: onStore, consecutive: true, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestList(ctx, t, f, f.compact, false, nil)
	}},
	{name: "List", on: onCacher, consecutive: true, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestList(ctx, t, f, f.compact, true, f.cache.recorder)
	}},
	{name: "ConsistentList", on: onBoth, consecutive: true, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestConsistentList(ctx, t, f, f.increaseRevision, f.cache != nil, true, f.cache != nil)
	}},
	{name: "GetListNonRecursive", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestGetListNonRecursive(ctx, t, f.increaseRevision, f)
	}},
	{name: "GetListWithErrorAggregation", on: onStore, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestGetListWithErrorAggregation(ctx, t, f, errBitsFlipped)
	}},
	{name: "GetListWithoutErrorAggregation", on: onStore, gates: withoutCorruptionReports, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestGetListWithoutErrorAggregation(ctx, t, f, errBitsFlipped)
	}},
	{name: "ListContinuation", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestListContinuation(ctx, t, f, f.checkDecrypted)
	}},
	{name: "ListPaginationRareObject", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestListPaginationRareObject(ctx, t, f, f.checkDecrypted)
	}},
	{name: "ListContinuationWithFilter", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestListContinuationWithFilter(ctx, t, f, f.checkDecrypted)
	}},
	{name: "ListInconsistentContinuation", on: onStore, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestListInconsistentContinuation(ctx, t, f, f.compact)
	}},
	{name: "CompactRevision", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestCompactRevision(ctx, t, f, f.increaseRevision, f.compact)
	}},
	{name: "Stats/count", on: onBoth, gates: withoutSizes, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestStats(ctx, t, f, f.codec, f.prefixer, false)
	}},
	{name: "Stats/size", on: onStore, run: func(ctx context.Context, t *testing.T, f *fixture) {
		require.NoError(t, f.EnableResourceSizeEstimation(f.listKeys))
		suite.RunTestStats(ctx, t, f, f.codec, f.prefixer, true)
	}},
	{name: "Stats/size", on: onCacher, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestStats(ctx, t, f, f.codec, f.prefixer, true)
	}},
}
