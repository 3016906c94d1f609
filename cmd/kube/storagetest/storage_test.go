package storagetest

import (
	"context"
	"errors"
	"path"
	"reflect"
	"runtime"
	"testing"

	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3"
	suite "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/util/feature"
	gates "k8s.io/component-base/featuregate/testing"
)

type (
	ctx = context.Context
	T   = *testing.T
)

// The suite's functions that need only a store. Its one test of the watch cache's bookmarks has no place here.
var plain = []func(ctx, T, storage.Interface){
	suite.RunTestCreateWithTTL, suite.RunTestCreateWithKeyExist, suite.RunTestGet, suite.RunTestKeySchema,
	suite.RunTestUnconditionalDelete, suite.RunTestConditionalDelete, suite.RunTestDeleteWithSuggestion,
	suite.RunTestDeleteWithSuggestionAndConflict, suite.RunTestDeleteWithConflict,
	suite.RunTestDeleteWithSuggestionOfDeletedObject, suite.RunTestValidateDeletionWithSuggestion,
	suite.RunTestValidateDeletionWithOnlySuggestionValid, suite.RunTestPreconditionalDeleteWithSuggestion,
	suite.RunTestPreconditionalDeleteWithOnlySuggestionPass, suite.RunTestGetListRecursivePrefix,
	suite.RunTestGuaranteedUpdateWithTTL, suite.RunTestGuaranteedUpdateWithConflict,
	suite.RunTestGuaranteedUpdateWithSuggestionAndConflict, suite.RunTestListPaging, suite.RunTestNamespaceScopedList,
	suite.RunTestWatch, suite.RunTestDeleteTriggerWatch, suite.RunTestWatchFromNonZero,
	suite.RunTestDelayedWatchDelivery, suite.RunTestWatchContextCancel, suite.RunTestWatcherTimeout,
	suite.RunTestWatchDeleteEventObjectHaveLatestRV, suite.RunTestWatchInitializationSignal,
	suite.RunTestClusterScopedWatch, suite.RunTestNamespaceScopedWatch, suite.RunSendInitialEventsBackwardCompatibility,
	suite.RunWatchSemantics, suite.RunWatchSemanticInitialEventsExtended, suite.RunWatchListMatchSingle,
}

// Those that also change how objects are stored.
var transforming = []func(ctx, T, suite.InterfaceWithPrefixTransformer){
	suite.RunTestListResourceVersionMatch, suite.RunTestGuaranteedUpdateChecksStoredData,
	suite.RunTestTransformationFailure, suite.RunTestWatchError, suite.RunWatchErrorIsBlockingFurtherEvents,
}

var others = map[string]func(ctx, T, *fixture){
	"RunTestCreate":           func(c ctx, t T, f *fixture) { suite.RunTestCreate(c, t, f, f.isStoredBare) },
	"RunTestGuaranteedUpdate": func(c ctx, t T, f *fixture) { suite.RunTestGuaranteedUpdate(c, t, f, f.isStoredBare) },
	"RunTestList":             func(c ctx, t T, f *fixture) { suite.RunTestList(c, t, f, f.compact, false, f.lists) },
	"RunTestConsistentList":   func(c ctx, t T, f *fixture) { suite.RunTestConsistentList(c, t, f, f.bump, false, true, false) },
	"RunTestCompactRevision":  func(c ctx, t T, f *fixture) { suite.RunTestCompactRevision(c, t, f, f.bump, f.compact) },
	"RunTestStats":            func(c ctx, t T, f *fixture) { suite.RunTestStats(c, t, f, f.codec, f.transform, false) },
	"RunTestWatchFromZero":    func(c ctx, t T, f *fixture) { suite.RunTestWatchFromZero(c, t, f, f.compact) },

	"RunTestGetListNonRecursive":          func(c ctx, t T, f *fixture) { suite.RunTestGetListNonRecursive(c, t, f.bump, f) },
	"RunTestListContinuation":             func(c ctx, t T, f *fixture) { suite.RunTestListContinuation(c, t, f, f.readsNoMore) },
	"RunTestListPaginationRareObject":     func(c ctx, t T, f *fixture) { suite.RunTestListPaginationRareObject(c, t, f, f.readsNoMore) },
	"RunTestListContinuationWithFilter":   func(c ctx, t T, f *fixture) { suite.RunTestListContinuationWithFilter(c, t, f, f.readsNoMore) },
	"RunTestListInconsistentContinuation": func(c ctx, t T, f *fixture) { suite.RunTestListInconsistentContinuation(c, t, f, f.compact) },
	"RunOptionalTestProgressNotify":       func(c ctx, t T, f *fixture) { suite.RunOptionalTestProgressNotify(c, t, f, f.bump) },
	"RunTestWatchDispatchBookmarkEvents":  func(c ctx, t T, f *fixture) { suite.RunTestWatchDispatchBookmarkEvents(c, t, f, false) },

	"RunTestDeleteWithConflictAndMissingExpectedTransformOrDecodeError": func(c ctx, t T, f *fixture) {
		suite.RunTestDeleteWithConflictAndMissingExpectedTransformOrDecodeError(c, t, f, f.codec.broken.Store)
	},
	"RunTestDeleteExpectedTransformOrDecodeError": func(c ctx, t T, f *fixture) {
		suite.RunTestDeleteExpectedTransformOrDecodeError(c, t, f, f.codec.broken.Store)
	},
	"RunTestDeleteWithSuggestionAndMissingExpectedTransformOrDecodeError": func(c ctx, t T, f *fixture) {
		suite.RunTestDeleteWithSuggestionAndMissingExpectedTransformOrDecodeError(c, t, f)
	},
	"RunTestWatchWithUnsafeDelete": func(c ctx, t T, f *fixture) { suite.RunTestWatchWithUnsafeDelete(c, t, f, corruption(c)) },
	"RunTestGetListWithoutErrorAggregation": func(c ctx, t T, f *fixture) {
		suite.RunTestGetListWithoutErrorAggregation(c, t, f, corruption(c))
	},
	"RunTestGetListWithErrorAggregation": func(c ctx, t T, f *fixture) {
		f.Interface = etcd3.NewStoreWithUnsafeCorruptObjectDeletion(f.Interface, pods)
		suite.RunTestGetListWithErrorAggregation(c, t, f, corruption(c))
	},
}

type unreadable struct{ value.Transformer }

func (unreadable) TransformFromStorage(ctx, []byte, value.Context) ([]byte, bool, error) {
	return nil, false, errors.New("bits flipped")
}

// corruption gives the error by which the API server knows a damaged object. Its type is private.
func corruption(c ctx) error {
	_, _, err := etcd3.WithCorruptObjErrorHandlingTransformer(unreadable{}).TransformFromStorage(c, nil, nil)
	return err
}

func nameOf(function any) string {
	return path.Ext(runtime.FuncForPC(reflect.ValueOf(function).Pointer()).Name())[1:]
}

func TestStorage(t *testing.T) {
	run := func(name string, test func(ctx, T, *fixture)) {
		t.Run(name, func(t T) {
			if name == "RunTestGetListWithoutErrorAggregation" {
				gates.SetFeatureGateDuringTest(t, feature.DefaultFeatureGate, features.AllowUnsafeMalformedObjectDeletion, false)
			}
			test(context.Background(), t, newFixture(t))
		})
	}
	for _, test := range plain {
		run(nameOf(test), func(c ctx, t T, f *fixture) { test(c, t, f) })
	}
	for _, test := range transforming {
		run(nameOf(test), func(c ctx, t T, f *fixture) { test(c, t, f) })
	}
	for name, test := range others {
		run(name, test)
	}
}
