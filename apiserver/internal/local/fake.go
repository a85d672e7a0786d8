package local

import (
	"context"
	"net"

	"github.com/spannerstore/spannerstore/internal/testkit/fakeserver"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

// StartFake serves Database from the tests' fake Spanner, in this process.
func StartFake(ctx context.Context, config fakespanner.Config) (host string, stop func(), err error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(loopback, "0"))
	if err != nil {
		return "", nil, err
	}
	fake, stop := fakeserver.New(listener)
	fake.Create(fakespanner.New(config), Database)
	return fake.Host, stop, nil
}

// FakeFlags connect to a fake as to Spanner Omni, so that a server does not adapt to the emulator.
func FakeFlags(host string) []string {
	return []string{"--spanner-endpoint=" + host, "--spanner-omni", "--spanner-plain-text"}
}
