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
	"k8s.io/klog/v2"
)

// listening is the flags that say where to serve, and to whom. They have etcd's names.
type listening struct {
	clientURLs, metricsURLs []string
	allowAnyone             bool
	insecureMetrics         bool
	tls                     serverTLS
}

func (l *listening) addFlags(flags *pflag.FlagSet) {
	flags.StringSliceVar(&l.clientURLs, "listen-client-urls", []string{"http://127.0.0.1:2379"}, "where to serve clients, as http, https, unix or unixs URLs")
	flags.StringSliceVar(&l.metricsURLs, "listen-metrics-urls", nil, "where else to serve the health checks and, to the operator, /metrics")
	flags.BoolVar(&l.allowAnyone, "insecure-allow-anyone", false, "serve clients without certificates beyond loopback, so that whoever can connect reads and writes every key")
	flags.BoolVar(&l.insecureMetrics, "insecure-metrics", false, "show /metrics, which name every tenant, to whoever can connect to --listen-metrics-urls")
	flags.Bool("allow-plain-text", false, "has no effect: see --insecure-allow-anyone")
	flags.Lookup("allow-plain-text").Hidden = true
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
	if tenants && l.tls.trustedCAFile == "" {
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
		case !a.local && !l.checksCertificates(a) && !l.allowAnyone:
			return fmt.Errorf("whoever can connect to %s could read and write every Secret: use https with --trusted-ca-file, or pass --insecure-allow-anyone", text)
		}
		anySecure = anySecure || a.secure
	}
	if !anySecure && l.tls.trustedCAFile != "" {
		return errors.New("--trusted-ca-file would check nobody, as --listen-client-urls has no https URL")
	}
	return l.tls.validate()
}

func (l *listening) checksCertificates(a address) bool { return a.secure && l.tls.trustedCAFile != "" }

type listeners struct {
	clients []net.Listener
	metrics []metricsListener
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
		listener, a, err := l.listen(ctx, "--listen-client-urls", text)
		if err != nil {
			return nil, err
		}
		opened.clients = append(opened.clients, listener)
		opened.clientURLs = append(opened.clientURLs, a.scheme+"://"+listener.Addr().String())
	}
	for _, text := range l.metricsURLs {
		listener, a, err := l.listen(ctx, "--listen-metrics-urls", text)
		if err != nil {
			return nil, err
		}
		opened.metrics = append(opened.metrics, metricsListener{listener, a.local})
		if !a.local && !l.checksCertificates(a) && !l.insecureMetrics {
			klog.InfoS("Serving only the health checks, since anyone can connect and --insecure-metrics is not set", "url", text)
		}
	}
	return opened, nil
}

func (l *listening) listen(ctx context.Context, flagName, text string) (listener net.Listener, a address, err error) {
	if a, err = parseAddress(flagName, text); err != nil {
		return nil, a, err
	}
	var config *tls.Config
	if a.secure {
		if config, err = l.tls.reloading(); err != nil {
			return nil, a, fmt.Errorf("%s: %w", text, err)
		}
	}
	if a.network == "unix" {
		removeDeadSocket(ctx, a.place)
	}
	if listener, err = new(net.ListenConfig).Listen(ctx, a.network, a.place); err != nil {
		return nil, a, err
	}
	if a.secure {
		listener = tls.NewListener(listener, config)
	}
	return listener, a, nil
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
	for _, listener := range l.clients {
		_ = listener.Close()
	}
	for _, listener := range l.metrics {
		_ = listener.Close()
	}
}
