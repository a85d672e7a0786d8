package replica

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
)

// address is a URL to listen on.
type address struct {
	scheme, network, place string
	// local means that only this machine can connect.
	secure, local bool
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

func (c *Config) checkWhoGetsIn() error {
	if len(c.ClientURLs) == 0 {
		return errors.New("--listen-client-urls is empty")
	}
	if c.Endpoint.Tenants && c.TLS.TrustedCAFile == "" {
		return errors.New("--tenants needs client certificates: set --trusted-ca-file, --cert-file and --key-file")
	}
	anySecure := false
	for _, text := range c.ClientURLs {
		a, err := parseAddress("--listen-client-urls", text)
		switch {
		case err != nil:
			return err
		case !a.secure && c.Endpoint.Tenants:
			return fmt.Errorf("--tenants cannot tell who connects to %s: use https", text)
		case c.openToStrangers(a) && !c.AllowAnyone:
			return fmt.Errorf("whoever can connect to %s could read and write every Secret: use https with --trusted-ca-file, or pass --insecure-allow-anyone", text)
		}
		anySecure = anySecure || a.secure
	}
	if !anySecure && c.TLS.TrustedCAFile != "" {
		return errors.New("--trusted-ca-file would check nobody, as --listen-client-urls has no https URL")
	}
	return nil
}

func (c *Config) openToStrangers(a address) bool {
	checksCertificates := a.secure && c.TLS.TrustedCAFile != ""
	return !a.local && !checksCertificates
}

type listener struct {
	net.Listener
	address
}

// listen returns the listeners that it has opened even if it fails. The caller closes them.
func (c *Config) listen(ctx context.Context, flagName string, urls []string) (opened []listener, err error) {
	for _, text := range urls {
		a, err := parseAddress(flagName, text)
		if err != nil {
			return opened, err
		}
		var config *tls.Config
		if a.secure {
			if config, err = c.TLS.config(); err != nil {
				return opened, fmt.Errorf("%s: %w", text, err)
			}
		}
		if a.network == "unix" {
			removeDeadSocket(ctx, a.place)
		}
		l, err := new(net.ListenConfig).Listen(ctx, a.network, a.place)
		if err != nil {
			return opened, err
		}
		if a.secure {
			l = tls.NewListener(l, config)
		}
		opened = append(opened, listener{l, a})
	}
	return opened, nil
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

// closeAll is harmless for a listener that its server has closed.
func closeAll(listeners []listener) {
	for _, l := range listeners {
		_ = l.Close()
	}
}
