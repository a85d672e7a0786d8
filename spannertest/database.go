package spannertest

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/spannerdb"
)

// InstanceVariable names the environment variable that points tests at a real
// instance, projects/P/instances/I, in place of the emulator. They then create
// and drop only databases of their own, named test-*.
const InstanceVariable = "SPANNERSTORE_TEST_INSTANCE"

const (
	emulatorInstance = "projects/test-project/instances/test-instance"
	// unusedKept is far below the emulator's limit of 100 databases.
	unusedKept = 20
)

// Run runs a package's tests against the emulator, and returns the exit code for
// TestMain. Without an emulator the tests fail, and they end at once if it crashes.
func Run(m *testing.M) int {
	if os.Getenv(InstanceVariable) != "" {
		return m.Run()
	}
	code, err := runOnEmulator(m.Run)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return code
}

func runOnEmulator(tests func() int) (code int, _ error) {
	emulator, err := Start(context.Background())
	if err != nil {
		return 0, err
	}
	defer emulator.Stop()
	if err := os.Setenv(hostVariable, emulator.Host); err != nil {
		return 0, err
	}
	ended := make(chan int, 1)
	go func() { ended <- tests() }()
	select {
	case code := <-ended:
		return code, nil
	case <-emulator.exited:
		// Each remaining test would wait minutes for it, and none would name the cause.
		return 0, fmt.Errorf("the Spanner emulator ended during the tests (%s): %s", emulator.command.ProcessState, emulator.output)
	}
}

// NewDatabase creates a database with the schema, and drops it when the test ends.
// On an emulator that this process launched, that may be later.
func NewDatabase(t testing.TB) string {
	t.Helper()
	name := newName(t)
	if err := spannerdb.CreateDatabase(t.Context(), name); err != nil {
		t.Fatalf("creating %s: %v", name, err)
	}
	if err := spannerdb.EnsureSchema(t.Context(), name); err != nil {
		t.Fatal(err)
	}
	return name.String()
}

// DatabaseName returns the name of a database that does not exist. If the test
// creates it, it is dropped as one from NewDatabase is.
func DatabaseName(t testing.TB) string {
	t.Helper()
	return newName(t).String()
}

func newName(t testing.TB) spannerdb.Name {
	t.Helper()
	instance := strings.TrimSuffix(strings.TrimSpace(os.Getenv(InstanceVariable)), "/")
	if spannerdb.OnEmulator() {
		instance = emulatorInstance
	} else if instance == "" {
		t.Fatalf("%s is not set: call spannertest.Run from TestMain", hostVariable)
	}
	name, err := spannerdb.ParseName(instance + "/databases/test-" + strings.ToLower(rand.Text()[:20]))
	if err != nil {
		t.Fatalf("%s: %v", InstanceVariable, err)
	}
	t.Cleanup(func() {
		for _, old := range toDrop(os.Getenv(hostVariable), name) {
			if err := drop(old); err != nil && status.Code(err) != codes.NotFound {
				t.Errorf("dropping %s: %v", old, err)
			}
		}
	})
	return name
}

// toDrop returns the databases to drop when the test of name has ended. On a host that outlives this process, that is name.
// The emulator goes on with a call after its client has gone, and can hang or crash if the
// database is dropped meanwhile. So one that this process launched keeps the latest few.
func toDrop(host string, name spannerdb.Name) (old []spannerdb.Name) {
	emulator, ours := launched.Load(host)
	if !ours {
		return []spannerdb.Name{name}
	}
	unused := emulator.(*Emulator).unused
	for {
		select {
		case unused <- name:
			return old
		default:
			old = append(old, <-unused)
		}
	}
}

func drop(name spannerdb.Name) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	admin, err := database.NewDatabaseAdminClient(ctx)
	if err != nil {
		return err
	}
	defer admin.Close()
	return admin.DropDatabase(ctx, &databasepb.DropDatabaseRequest{Database: name.String()})
}
