package local

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// StartEtcdMembers starts an empty etcd of three members, with a round trip of so long between any two.
// Clients reach them with no delay.
func StartEtcdMembers(ctx context.Context, binaries, dir string, roundTrip time.Duration) (urls []string, stop func(), err error) {
	const members = 3
	var stops []func()
	stop = func() {
		for _, stopOne := range stops {
			stopOne()
		}
	}
	var listens, advertised, cluster [members]string
	for i := range members {
		if listens[i], err = FreeAddress(ctx); err != nil {
			return nil, stop, err
		}
		relay, stopRelay, err := startRelay(ctx, listens[i], roundTrip/2)
		if err != nil {
			return nil, stop, err
		}
		stops = append(stops, stopRelay)
		advertised[i] = "http://" + relay
		cluster[i] = fmt.Sprintf("m%d=%s", i, advertised[i])
	}
	for i := range members {
		name := fmt.Sprint("m", i)
		member, err := startPeer(ctx, binaries, "etcd", filepath.Join(dir, name), nil, func(address string) []string {
			return []string{
				"--name=" + name, "--listen-client-urls=http://" + address, "--advertise-client-urls=http://" + address,
				"--listen-peer-urls=http://" + listens[i], "--initial-advertise-peer-urls=" + advertised[i], "--initial-cluster=" + strings.Join(cluster[:], ","),
			}
		})
		if err != nil {
			return nil, stop, err
		}
		urls, stops = append(urls, member.URL), append(stops, member.Kill)
	}
	return urls, stop, nil
}

// startRelay passes connections on to target, and delays their bytes in each direction.
func startRelay(ctx context.Context, target string, delay time.Duration) (address string, stop func(), err error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(loopback, "0"))
	if err != nil {
		return "", nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	var relays sync.WaitGroup
	relays.Go(func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := new(net.Dialer).DialContext(ctx, "tcp", target)
			if err != nil {
				_ = near.Close() // The member will connect again.
				continue
			}
			closeBoth := func() { _ = errors.Join(near.Close(), far.Close()) } // One of them has failed already.
			context.AfterFunc(ctx, closeBoth)
			for _, way := range [][2]net.Conn{{near, far}, {far, near}} {
				relays.Go(func() {
					defer closeBoth()
					_, _ = io.Copy(lateWriter{way[0], delay}, way[1]) // It ends when either side does.
				})
			}
		}
	})
	return listener.Addr().String(), func() {
		cancel()
		_ = listener.Close() // That ends Accept.
		relays.Wait()
	}, nil
}

type lateWriter struct {
	out   io.Writer
	delay time.Duration
}

// Write sleeps in the kernel, as Go's own timers round a short wait up to a millisecond.
func (w lateWriter) Write(data []byte) (int, error) {
	_, _ = unix.Select(0, nil, nil, nil, new(unix.NsecToTimeval(w.delay.Nanoseconds()))) // A signal only makes one delay shorter.
	return w.out.Write(data)
}
