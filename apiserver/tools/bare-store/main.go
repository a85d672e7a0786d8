// Command bare-store is the benchmarks' floor: the least that any store on Spanner must do for an apiserver.
//
// It answers etcd's protocol from memory, and makes only the bare calls to the emulator: two for the writes
// that are waiting, one for a get, and one for another server's events. It ignores what they return.
// So it is no store to keep anything in. It has no past revisions, no expiry and no limits.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
)

func main() {
	addresses := flag.String("listen", "", "a comma-separated `list` of addresses, each of which stands for a server")
	flag.Parse()
	if err := run(context.Background(), strings.Split(*addresses, ",")); err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, addresses []string) error {
	if !spannerdb.OnEmulator() {
		return errors.New("SPANNER_EMULATOR_HOST must name an emulator")
	}
	name, err := spannerdb.ParseName(local.Database)
	if err != nil {
		return err
	}
	if err := spannerdb.EnsureSchema(ctx, name); err != nil {
		return err
	}
	client, err := spannerdb.Connect(ctx, name)
	if err != nil {
		return err
	}
	defer client.Close()
	shared := newStore(client)
	for range addresses {
		shared.addServer()
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return shared.commitAll(ctx) })
	for i, s := range shared.servers {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", addresses[i])
		if err != nil {
			return err
		}
		rpc := grpc.NewServer()
		pb.RegisterKVServer(rpc, s)
		pb.RegisterWatchServer(rpc, s)
		pb.RegisterLeaseServer(rpc, s)
		pb.RegisterMaintenanceServer(rpc, s)
		context.AfterFunc(ctx, rpc.Stop)
		group.Go(func() error { return rpc.Serve(listener) })
		group.Go(func() error { return s.followOthers(ctx) })
	}
	return group.Wait()
}
