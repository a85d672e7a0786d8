package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"strings"
	"syscall"

	"github.com/spf13/pflag"
)

// listening is the flags that say where to serve, and to whom. They have etcd's names.
type listening struct {
	clientURLs, metricsURLs []string
	allowPlainText          bool
	tls                     serverTLS
}

func (l *listening) addFlags(flags *pflag.FlagSet) {
	flags.StringSliceVar(&l.clientURLs, "listen-client-urls", []string{"http://127.0.0.1:2379"}, "where to serve clients, as http, https, unix or unixs URLs")
	flags.StringSliceVar(&l.metricsURLs, "listen-metrics-urls", nil, "where else to serve /metrics and the health checks, which show no keys or values")
	flags.BoolVar(&l.allowPlainText, "allow-plain-text", false, "serve clients over http off loopback, where whoever can connect can read and write every key")
	l.tls.addFlags(flags)
}

// address is a URL to listen on.
type address struct {
	scheme, network, place string
	secure, local          bool
}

func parseAddress(flagName, text string) (address, error) {
	malformed := fmt.Errorf("%s has %q: write http://IP:PORT, https://IP:PORT or unix:///PATH", flagName, text)
	parsed, err := url.Parse(strings.TrimSpace(text))
	if err != nil {
		return address{}, malformed
	}
	switch scheme := parsed.Scheme; scheme {
	case "unix", "unixs":
		if path := parsed.Host + parsed.Path; path != "" {
			return address{scheme: scheme, network: "unix", place: path, secure: scheme == "unixs", local: true}, nil
		}
	case "http", "https":
		ip := net.ParseIP(parsed.Hostname())
		local := ip.IsLoopback() || parsed.Hostname() == "localhost"
		if (local || ip != nil) && parsed.Port() != "" && strings.Trim(parsed.Path, "/") == "" {
			return address{scheme: scheme, network: "tcp", place: parsed.Host, secure: scheme == "https", local: local}, nil
		}
	}
	return address{}, malformed
}

func (l *listening) validate(tenants bool) error {
	if len(l.clientURLs) == 0 {
		return errors.New("--listen-client-urls is empty")
	}
	if tenants && l.tls.info.TrustedCAFile == "" {
		return errors.New("--tenants needs client certificates: set --trusted-ca-file, --cert-file and --key-file")
	}
	anySecure := false
	for _, text := range l.clientURLs {
		a, err := parseAddress("--listen-client-urls", text)
		switch {
		case err != nil:
			return err
		case !a.secure && tenants:
			return fmt.Errorf("--tenants cannot tell who connects to %s: use https", text)
		case !a.secure && !a.local && !l.allowPlainText:
			return fmt.Errorf("%s is plain text off loopback, where whoever can connect can read every Secret: use https, or pass --allow-plain-text", text)
		}
		anySecure = anySecure || a.secure
	}
	if !anySecure && l.tls.info.TrustedCAFile != "" {
		return errors.New("--trusted-ca-file would check nobody, as --listen-client-urls has no https URL")
	}
	return l.tls.validate()
}

type listeners struct {
	clients, metrics []net.Listener
	// clientURLs have the ports that the system chose.
	clientURLs []string
}

func (l *listening) open(ctx context.Context) (_ *listeners, err error) {
	opened := &listeners{}
	defer func() {
		if err != nil {
			opened.close()
		}
	}()
	for _, text := range l.clientURLs {
		listener, bound, err := l.listen(ctx, "--listen-client-urls", text)
		if err != nil {
			return nil, err
		}
		opened.clients, opened.clientURLs = append(opened.clients, listener), append(opened.clientURLs, bound)
	}
	for _, text := range l.metricsURLs {
		listener, _, err := l.listen(ctx, "--listen-metrics-urls", text)
		if err != nil {
			return nil, err
		}
		opened.metrics = append(opened.metrics, listener)
	}
	return opened, nil
}

func (l *listening) listen(ctx context.Context, flagName, text string) (listener net.Listener, bound string, err error) {
	a, err := parseAddress(flagName, text)
	if err != nil {
		return nil, "", err
	}
	var config *tls.Config
	if a.secure {
		if config, err = l.tls.reloading(); err != nil {
			return nil, "", fmt.Errorf("%s: %w", text, err)
		}
	}
	if a.network == "unix" {
		removeDeadSocket(ctx, a.place)
	}
	if listener, err = new(net.ListenConfig).Listen(ctx, a.network, a.place); err != nil {
		return nil, "", err
	}
	if a.secure {
		listener = tls.NewListener(listener, config)
	}
	return listener, a.scheme + "://" + listener.Addr().String(), nil
}

// removeDeadSocket clears what a killed replica left. If anything else is at path, listening fails and says so.
func removeDeadSocket(ctx context.Context, path string) {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != os.ModeSocket {
		return
	}
	if conn, err := new(net.Dialer).DialContext(ctx, "unix", path); err == nil {
		_ = conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(path)
	}
}

// close is harmless for a listener that its server has closed.
func (l *listeners) close() {
	for _, listener := range append(l.clients, l.metrics...) {
		_ = listener.Close()
	}
}
