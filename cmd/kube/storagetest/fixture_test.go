// Package storagetest runs kube-apiserver's storage tests against `coracle datastore`. tests/datastore starts it.
package storagetest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/api/apitesting"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3"
	suite "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/utils/clock"
)

const storedPrefix = "test!"

var (
	pods      = schema.GroupResource{Resource: "pods"}
	databases atomic.Int32
)

// A fixture is the API server's store on a datastore of its own, with the hooks that the suite asks for.
type fixture struct {
	storage.Interface
	client    *kubernetes.Client
	lists     *suite.KubernetesRecorder
	reads     *suite.KVRecorder
	codec     *breakableCodec
	prefix    *suite.PrefixTransformer
	transform *swappable
}

// swappable lets a test replace the transformer under a store that is in use.
type swappable struct {
	current atomic.Pointer[value.Transformer]
}

func (s *swappable) TransformFromStorage(ctx context.Context, data []byte, c value.Context) ([]byte, bool, error) {
	return (*s.current.Load()).TransformFromStorage(ctx, data, c)
}

func (s *swappable) TransformToStorage(ctx context.Context, data []byte, c value.Context) ([]byte, error) {
	return (*s.current.Load()).TransformToStorage(ctx, data, c)
}

func (s *swappable) swap(next value.Transformer) (undo func()) {
	previous := s.current.Swap(&next)
	return func() { s.current.Store(previous) }
}

type breakableCodec struct {
	runtime.Codec
	broken atomic.Bool
}

func (c *breakableCodec) Decode(data []byte, kind *schema.GroupVersionKind, into runtime.Object) (runtime.Object, *schema.GroupVersionKind, error) {
	if c.broken.Load() {
		return nil, nil, errors.New("the codec is broken")
	}
	return c.Codec.Decode(data, kind, into)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func await(t *testing.T, done func() bool) {
	t.Helper()
	must(t, wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, 2*time.Minute, true,
		func(context.Context) (bool, error) { return done(), nil }))
}

func startDatastore(t *testing.T) *kubernetes.Client {
	binary, dsn := os.Getenv("CORACLE_TEST_BINARY"), os.Getenv("CORACLE_TEST_DSN")
	if binary == "" || dsn == "" {
		t.Fatal("there is no datastore to test. Run scripts/test-datastore.")
	}
	// A test's own folder has too long a name for a socket.
	folder, err := os.MkdirTemp("", "storagetest")
	must(t, err)
	socket := filepath.Join(folder, "store.sock")
	dsn = strings.Replace(dsn, "NAME", fmt.Sprintf("test%d", databases.Add(1)), 1)
	server := exec.Command(binary, "datastore", "--endpoint", dsn, "--listen-address", "unix://"+socket,
		"--watch-progress-notify-interval", "1s")
	server.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	must(t, server.Start())
	t.Cleanup(func() {
		_ = server.Process.Kill()
		_ = server.Wait()
		_ = os.RemoveAll(folder)
	})
	await(t, func() bool { _, err := os.Stat(socket); return err == nil })

	return connect(t, "unix://"+socket)
}

func connect(t *testing.T, endpoint string) *kubernetes.Client {
	client, err := kubernetes.New(clientv3.Config{Endpoints: []string{endpoint}, Logger: zap.NewNop()})
	must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	await(t, func() bool { _, err := client.KV.Get(t.Context(), "health"); return err == nil })
	return client
}

func newFixture(t *testing.T) *fixture {
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, metav1.SchemeGroupVersion)
	must(t, errors.Join(example.AddToScheme(scheme), examplev1.AddToScheme(scheme)))
	f := &fixture{
		client:    startDatastore(t),
		codec:     &breakableCodec{Codec: apitesting.TestCodec(serializer.NewCodecFactory(scheme), examplev1.SchemeGroupVersion)},
		prefix:    suite.NewPrefixTransformer([]byte(storedPrefix), false),
		transform: &swappable{},
	}
	f.transform.swap(f.prefix)
	f.lists = suite.NewKubernetesRecorder(f.client.Kubernetes)
	f.reads = suite.NewKVRecorder(f.client.KV, f.lists)
	f.client.Kubernetes, f.client.KV = f.lists, f.reads

	// On a client of its own, so that its reads are not counted as the store's.
	compactor := etcd3.NewCompactor(connect(t, f.client.Endpoints()[0]).Client, 0, clock.RealClock{}, nil)
	t.Cleanup(compactor.Stop)
	// The default would stretch a lease of one second to a minute.
	leases := etcd3.NewDefaultLeaseManagerConfig()
	leases.ReuseDurationSeconds = 1
	versioner := storage.APIObjectVersioner{}
	store, err := etcd3.New(f.client, compactor, f.codec,
		func() runtime.Object { return &example.Pod{} }, func() runtime.Object { return &example.PodList{} },
		"", "/pods/", pods, f.transform, leases, etcd3.NewDefaultDecoder(f.codec, versioner), versioner)
	must(t, err)
	t.Cleanup(store.Close)
	f.Interface = store
	return f
}

func (f *fixture) UpdatePrefixTransformer(modify suite.PrefixTransformerModifier) func() {
	return f.transform.swap(modify(suite.NewPrefixTransformer([]byte(storedPrefix), false)))
}

func (f *fixture) UpdateTransformer(modify suite.TransformerModifier) func() {
	return f.transform.swap(modify(*f.transform.current.Load()))
}

func (f *fixture) bump(ctx context.Context, t *testing.T) int64 {
	answer, err := f.client.KV.Put(ctx, "unrelated", "")
	must(t, err)
	return answer.Header.Revision
}

// compact does what the API server's compactor does, and waits until the store has heard of it.
func (f *fixture) compact(ctx context.Context, t *testing.T, resourceVersion string) {
	revision, err := strconv.ParseInt(resourceVersion, 10, 64)
	must(t, err)
	claim, err := f.client.KV.Get(ctx, "compact_rev_key")
	must(t, err)
	var version int64
	for _, kv := range claim.Kvs {
		version = kv.Version
	}
	_, _, _, err = etcd3.Compact(ctx, f.client.Client, version, revision)
	must(t, err)
	await(t, func() bool { return f.CompactRevision() == revision })
}

// isStoredBare requires that the stored object carries no resource version of its own.
func (f *fixture) isStoredBare(ctx context.Context, t *testing.T, key string) {
	answer, err := f.client.KV.Get(ctx, key)
	must(t, err)
	if len(answer.Kvs) != 1 {
		t.Fatalf("%s is not stored", key)
	}
	object, err := runtime.Decode(f.codec, answer.Kvs[0].Value[len(storedPrefix):])
	must(t, err)
	if version := object.(*example.Pod).ResourceVersion; version != "" {
		t.Errorf("%s is stored with the resource version %s", key, version)
	}
}

// readsNoMore requires that a list decoded only the objects that it needed, in pages that double in size.
func (f *fixture) readsNoMore(t *testing.T, pageSize, objects uint64) {
	pages := uint64(1)
	for covered, page := uint64(1), pageSize; pageSize > 0 && covered < objects; pages++ {
		page = min(2*page, 10000)
		covered += page
	}
	decoded, requests := f.prefix.GetReadsAndReset(), f.reads.GetReadsAndReset()+f.reads.GetStreamReadsAndReset()
	if decoded != objects || requests != pages {
		t.Errorf("decoded %d objects in %d requests, and should have %d in %d", decoded, requests, objects, pages)
	}
}
