package cli

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
)

var lifeSeeds = flag.Int("life-seeds", 8, "how many sequences TestRandomLives runs")

const stepsInALife = 120

var tenantNames = []string{"ant", "bee", "cat"}

// backup is an export, with the tenants that it should hold.
type backup struct {
	path    string
	tenants map[string]modelTenant
}

// lives is one random sequence.
type lives struct {
	*world
	random  *rand.Rand
	model   map[string]modelTenant
	backups []backup
	// revisions are some that were once current.
	revisions []int64
	written   int
	// seen counts what has happened, in all sequences.
	seen map[string]int

	// background is the frozen commands and the watches. checks run once those have ended.
	background sync.WaitGroup
	watching   context.Context
	checks     []func()
}

// TestRandomLives runs every command and call that bears on a tenant's life, and kills, freezes
// and repeats the commands. After each step, every tenant must hold and reach what the model says.
func TestRandomLives(t *testing.T) {
	testkit.QuietLogs(t)
	seen := map[string]int{}
	for seed := range uint64(*lifeSeeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			testkit.InVirtualTime(t, func(t *testing.T) {
				l := &lives{world: newWorld(t, seed, tenantNames...), random: rand.New(rand.NewPCG(seed, 0)), model: map[string]modelTenant{}, seen: seen}
				l.live()
			})
		})
	}
	for _, happening := range []string{
		"tenant add", "tenant set", "tenant clone", "drop", "open", "restore", "import", "export", "abort",
		"UserAdd", "UserGrantRole", "RoleDelete", "UserDelete", "killed", "frozen", "twice", "left unfinished", "watch", "past read", "move",
	} {
		require.Positive(t, seen[happening], happening)
	}
	t.Log(seen)
}

func (l *lives) live() {
	for _, name := range tenantNames {
		l.model[name] = newModelTenant()
	}
	var stopWatching context.CancelFunc
	l.watching, stopWatching = context.WithCancel(l.Context())
	defer l.background.Wait()
	defer stopWatching()
	steps := []func(name string){
		l.put, l.put, l.put, l.put, l.put, l.deleteAll, l.watch, l.watch, l.readPast, l.manage, l.manage, l.manage,
		l.add, l.set, l.drop, l.open, l.undo, l.undo, l.export, l.load, l.load, l.load, l.clone, l.clone,
	}
	for range stepsInALife {
		pick(l.random, steps...)(pick(l.random, tenantNames...))
		l.requireModel(l.world)
	}
	time.Sleep(time.Minute)
	stopWatching()
	l.background.Wait()
	l.requireModel(l.world)
	for _, check := range l.checks {
		check()
	}
	l.move()
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// reach returns all the keys that a tenant's clients may name.
func reach(name string, m modelTenant) table.Range {
	if m.ownKeys {
		return table.Range{Start: "\x00", End: "\x00"}
	}
	return table.Prefix("/" + name + "/")
}

// observed is a tenant as its operator and its manager find it.
type observed struct {
	Listed settingsReport
	Values []string
}

func (w *world) observe() map[string]observed {
	listed, err := w.run("tenant", "ls", "-o", "json")
	require.NoError(w, err)
	all := map[string]observed{}
	for _, tenant := range parse[tenantsReport](w.T, listed).Tenants {
		all[tenant.Name] = observed{Listed: tenant.settingsReport}
	}
	for _, name := range tenantNames {
		values, _, _ := w.list(administrator, table.Prefix("/"+name+"/"), 0) // Unfinished work shows in the list.
		all[name] = observed{all[name].Listed, sets.List(values)}
	}
	return all
}

func (m modelTenant) observed(name string) observed {
	return observed{m.listed(name), sets.List(m.values)}
}

func (l *lives) requireModel(w *world) {
	found := w.observe()
	for _, name := range tenantNames {
		m := l.model[name]
		require.Equal(l, m.observed(name), found[name])
		values, current, err := w.list(name, reach(name, m), 0)
		require.Equal(l, m.reads(), err == nil, "%s reads: %v", name, err)
		if err == nil {
			require.Equal(l, m.values, values, name)
			l.revisions = append(l.revisions, current)
		}
		if m.known {
			_, err = w.kv(name).DeleteRange(l.Context(), &pb.DeleteRangeRequest{Key: []byte("/" + name + "/missing")})
			require.Equal(l, m.writes(), err == nil, "%s writes: %v", name, err)
		}
	}
}

// settle takes the outcome of a call or a command that ran to its end.
func (l *lives) settle(kind, name string, after modelTenant, allowed bool, err error) {
	l.Log(kind, name, err)
	require.Equal(l, allowed, err == nil, "%s of %s: %v", kind, name, err)
	if err == nil {
		l.model[name] = after
		l.seen[kind]++
	}
}

func (l *lives) put(name string) {
	m := l.model[name]
	for range 1 + l.random.IntN(3) {
		l.written++
		value := fmt.Sprint(name, l.written)
		_, err := l.kv(name).Put(l.Context(), &pb.PutRequest{Key: []byte("/" + name + "/" + value), Value: []byte(value)})
		if err == nil {
			m = m.holding(m.values.Union(sets.New(value)))
		}
		l.settle("put", name, m, m.writes(), err)
	}
}

// deleteAll is a manager's.
func (l *lives) deleteAll(name string) {
	m, keys := l.model[name], table.Prefix("/"+name+"/")
	_, err := l.kv(administrator).DeleteRange(l.Context(), &pb.DeleteRangeRequest{Key: []byte(keys.Start), RangeEnd: []byte(keys.End)})
	allowed := m.access == "" || len(m.values) == 0
	m.values = sets.New[string]()
	l.settle("delete", name, m, allowed, err)
}

func (l *lives) readPast(name string) {
	for range min(5, len(l.revisions)) {
		values, _, err := l.list(name, reach(name, l.model[name]), pick(l.random, l.revisions...))
		if err == nil {
			require.True(l, l.model[name].reads())
			require.Empty(l, values.Difference(l.model[name].life.values), "%s read the past of another life", name)
			l.seen["past read"]++
		}
	}
}

// watch starts now, in the past or in the future, and is never ended by its client.
func (l *lives) watch(name string) {
	m := l.model[name]
	if len(l.revisions) == 0 {
		return
	}
	ahead := l.revisions[len(l.revisions)-1] + l.random.Int64N(int64(10*time.Second))
	keys, start := reach(name, m), pick(l.random, 0, 1, ahead, ahead, pick(l.random, l.revisions...))
	stream, err := pb.NewWatchClient(l.connections[name]).Watch(l.watching)
	require.NoError(l, err)
	create := &pb.WatchCreateRequest{Key: []byte(keys.Start), RangeEnd: []byte(keys.End), StartRevision: start, PrevKv: true}
	require.NoError(l, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}))
	got := sets.New[string]()
	response, err := stream.Recv()
	l.background.Go(func() {
		for ; err == nil; response, err = stream.Recv() {
			for _, event := range response.Events {
				got.Insert(cmp.Or(string(event.Kv.Value), string(event.PrevKv.GetValue())))
			}
		}
	})
	l.checks = append(l.checks, func() {
		require.Empty(l, got.Difference(m.life.values), "a watch of %s from %d saw another life", name, start)
		l.seen["watch"] += len(got)
	})
}

// manage makes one or two calls, so that a name which is removed is often added again.
func (l *lives) manage(name string) {
	call := pick(l.random, "UserAdd", "UserGrantRole", "UserGrantRole", "RoleDelete", "UserDelete")
	l.call(call, name)
	if call == "UserDelete" && l.random.IntN(3) > 0 {
		l.call("UserAdd", name)
	}
}

func (l *lives) call(call, name string) {
	ctx, m, auth := l.Context(), l.model[name], pb.NewAuthClient(l.connections[administrator])
	switch call {
	case "UserAdd":
		_, err := auth.UserAdd(ctx, &pb.AuthUserAddRequest{Name: name, Options: &authpb.UserAddOptions{NoPassword: true}})
		after, allowed := m.userAdd()
		l.settle("UserAdd", name, after, allowed, err)
	case "UserGrantRole":
		_, err := auth.UserGrantRole(ctx, &pb.AuthUserGrantRoleRequest{User: name, Role: name})
		after, allowed := m.granted("")
		l.settle("UserGrantRole", name, after, allowed, err)
	case "RoleDelete":
		_, err := auth.RoleDelete(ctx, &pb.AuthRoleDeleteRequest{Role: name})
		after, allowed := m.granted("ungranted")
		l.settle("RoleDelete", name, after, allowed, err)
	case "UserDelete":
		hurried, cancel := context.WithTimeout(ctx, l.delay())
		defer cancel()
		_, err := auth.UserDelete(hurried, &pb.AuthUserDeleteRequest{Name: name})
		after, allowed := m.granted("removed")
		if allowed {
			// The manager looks, and tries again.
			time.Sleep(100 * time.Millisecond)
			if _, missing := auth.UserGet(ctx, &pb.AuthUserGetRequest{Name: name}); missing == nil {
				_, err = auth.UserDelete(ctx, &pb.AuthUserDeleteRequest{Name: name})
			} else {
				err = nil
			}
		}
		l.settle("UserDelete", name, after, allowed, err)
	}
}

func (l *lives) delay() time.Duration {
	return time.Duration(l.random.Int64N(int64(200 * time.Millisecond)))
}

// command runs one as it comes, twice, or after a run that was killed or frozen.
func (l *lives) command(kind, name string, after modelTenant, allowed bool, args ...string) {
	before, mishap := l.model[name], pick(l.random, "none", "twice", "killed", "frozen")
	if !allowed {
		mishap = "none"
	}
	l.Log(mishap, args)
	l.seen[mishap]++
	switch mishap {
	case "none":
		_, err := l.run(args...)
		l.settle(kind, name, after, allowed, err)
		return
	case "twice":
		_, err := l.run(args...)
		l.settle(kind, name, after, allowed, err)
	case "killed":
		if l.kill(l.delay(), args) == nil {
			require.Equal(l, after.observed(name), l.observe()[name])
		}
	case "frozen":
		l.freeze(l.delay(), time.Duration(2+l.random.IntN(8))*time.Second, args, &l.background)
	}
	found := l.observe()[name]
	l.requireWholeOrClosed(name, before, after)
	if found.Listed.State == "importing" && l.random.IntN(2) == 0 {
		_, err := l.run("import", "--abort", "--tenant", name)
		l.settle("abort", name, before.aborted(after), true, err)
		return
	}
	// A command may refuse to do again what has been done.
	if _, err := l.run(args...); !assert.ObjectsAreEqual(after.observed(name), found) {
		l.settle(kind, name, after, allowed, err)
	}
	l.model[name] = after
}

// requireWholeOrClosed follows a command that may have stopped halfway.
func (l *lives) requireWholeOrClosed(name string, before, after modelTenant) {
	if slices.Contains([]string{"importing", "dropping", "restoring"}, l.observe()[name].Listed.State) {
		l.seen["left unfinished"]++
	}
	if values, _, err := l.list(name, reach(name, after), 0); err == nil {
		require.True(l, before.reads() && values.Equal(before.values) || after.reads() && values.Equal(after.values), "%s was served %v", name, values)
	}
	if report, err := l.run("export", filepath.Join(l.TempDir(), "half.db"), "--tenant", name, "-o", "json"); err == nil {
		require.Contains(l, []int{len(before.values), len(after.values)}, int(parse[exportReport](l.T, report).Objects))
	}
}

func (l *lives) add(name string) { l.addWith(name, l.random.IntN(2) == 0) }

func (l *lives) addWith(name string, ownKeys bool) {
	after, allowed := l.model[name].add(ownKeys)
	l.command("tenant add", name, after, allowed, "tenant", "add", name, "--yes", fmt.Sprint("--own-keys=", ownKeys))
}

func (l *lives) set(name string) {
	access, quota := pick(l.random, "", "", "", "read-only", "suspended"), pick[int64](l.random, 0, 0, 5000, 9000)
	after, allowed := l.model[name].set(access, quota)
	typed := "default"
	if quota != 0 {
		typed = fmt.Sprint(quota)
	}
	l.command("tenant set", name, after, allowed, "tenant", "set", name, "--state", cmp.Or(access, "serving"), "--write-quota", typed)
}

func (l *lives) drop(name string) {
	after, allowed := l.model[name].drop()
	l.command("drop", name, after, allowed, "drop", "--tenant", name, "--yes", "--quiet-for=0s")
}

func (l *lives) open(name string) {
	after, allowed := l.model[name].open()
	l.command("open", name, after, allowed, "open", "--tenant", name, "--yes")
}

func (l *lives) undo(name string) {
	after, allowed := l.model[name].undoDrop()
	l.command("restore", name, after, allowed, "restore", "--tenant", name, "--yes")
}

func (l *lives) clone(name string) {
	from := pick(l.random, tenantNames...)
	if from != name && l.random.IntN(3) > 0 {
		l.drop(name)
		l.addWith(name, true)
	}
	after, allowed := l.model[name].cloneOf(l.model[from])
	l.command("tenant clone", name, after, allowed, "tenant", "clone", from, name, "--exact")
}

// exportAll saves the whole database, and reports whether that had any keys.
func (l *lives) exportAll() bool {
	saved := backup{filepath.Join(l.TempDir(), "all.db"), maps.Clone(l.model)}
	_, err := l.run("export", saved.path)
	hasKeys := slices.ContainsFunc(tenantNames, func(name string) bool { return len(l.model[name].values) > 0 })
	require.Equal(l, hasKeys, err == nil, err)
	if hasKeys {
		l.backups = append(l.backups, saved)
		l.seen["export"]++
	}
	return hasKeys
}

func (l *lives) export(string) { l.exportAll() }

// load imports one tenant of a whole backup. It chooses that one by its prefix, or only by the name of the target.
func (l *lives) load(name string) {
	if len(l.backups) == 0 {
		return
	}
	if l.random.IntN(2) == 0 {
		l.drop(name)
	}
	file, from, m := pick(l.random, l.backups...), pick(l.random, tenantNames...), l.model[name]
	args := []string{"import", file.path, "--tenant", name, "--yes", "--prefix", from}
	if from == name && file.tenants[name].known {
		args = args[:5]
	}
	source := file.tenants[from]
	after, allowed := m.importing(source, from == name)
	if len(m.values) > 0 && allowed && from != name {
		// The same values may have other keys, which the model does not know.
		return
	}
	l.command("import", name, after, allowed && len(source.values) > 0 && (after.ownKeys || !source.ownKeys), args...)
}

// move takes the whole database to a new one, where nothing may differ.
func (l *lives) move() {
	if !l.exportAll() {
		return
	}
	next := newWorld(l.T, 0, tenantNames...)
	_, err := next.run("import", l.backups[len(l.backups)-1].path)
	require.NoError(l, err)
	l.requireModel(next)
	l.seen["move"]++
}
