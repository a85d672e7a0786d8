package cli

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/spf13/pflag"
	"go.etcd.io/etcd/client/pkg/v3/tlsutil"
	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/pemfile"
)

// serverTLS is etcd's flags for TLS with clients.
type serverTLS struct {
	certFile, keyFile, trustedCAFile string
	clientCertAuth                   bool
	allowedHostnames                 []string
	cipherSuites                     []string
	minVersion, maxVersion           string
	// base has the suites and the versions, once they are validated.
	base tls.Config
	// revoked has no path without the flag.
	revoked revocations
}

func (s *serverTLS) addFlags(flags *pflag.FlagSet) {
	flags.StringVar(&s.certFile, "cert-file", "", "the server's certificate, for https")
	flags.StringVar(&s.keyFile, "key-file", "", "the server's private key")
	flags.StringVar(&s.trustedCAFile, "trusted-ca-file", "", "the authority that every https client's certificate must come from")
	flags.BoolVar(&s.clientCertAuth, "client-cert-auth", false, "require client certificates, as --trusted-ca-file does")
	flags.StringVar(&s.revoked.path, "client-crl-file", "", "a list of revoked client certificates, in PEM or DER")
	flags.StringSliceVar(&s.allowedHostnames, "client-cert-allowed-hostname", nil, "accept only client certificates for one of these hosts")
	flags.StringSliceVar(&s.cipherSuites, "cipher-suites", nil, "the cipher suites for TLS 1.2 (default Go's)")
	flags.StringVar(&s.minVersion, "tls-min-version", string(tlsutil.TLSVersion12), "TLS1.2 or TLS1.3")
	flags.StringVar(&s.maxVersion, "tls-max-version", "", "TLS1.2 or TLS1.3 (default the latest)")
}

func (s *serverTLS) validate() (err error) {
	if s.trustedCAFile == "" && (s.clientCertAuth || s.revoked.path != "" || len(s.allowedHostnames) > 0) {
		// The system's roots would vouch for anyone with a public certificate.
		return errors.New("--client-cert-auth, --client-crl-file and --client-cert-allowed-hostname need --trusted-ca-file")
	}
	// To Go, an empty list means no suites, and only nil means the default.
	if len(s.cipherSuites) > 0 {
		if s.base.CipherSuites, err = tlsutil.GetCipherSuites(s.cipherSuites); err != nil {
			return fmt.Errorf("--cipher-suites: %w", err)
		}
	}
	if s.base.MinVersion, err = tlsutil.GetTLSVersion(s.minVersion); err != nil {
		return fmt.Errorf("--tls-min-version: %w", err)
	}
	if s.base.MaxVersion, err = tlsutil.GetTLSVersion(s.maxVersion); err != nil {
		return fmt.Errorf("--tls-max-version: %w", err)
	}
	if s.base.MaxVersion != 0 && s.base.MaxVersion < s.base.MinVersion {
		return errors.New("--tls-max-version is below --tls-min-version")
	}
	if s.revoked.path != "" {
		return s.revoked.reload()
	}
	return nil
}

// reloading returns a configuration that reads the files again for each connection,
// the authority's too. While a rotation has left them unusable, it keeps the last that worked.
func (s *serverTLS) reloading() (*tls.Config, error) {
	first, err := s.load()
	if err != nil {
		return nil, err
	}
	var last atomic.Pointer[tls.Config]
	last.Store(first)
	complaints := &rate.Sometimes{Interval: time.Minute}
	return &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		fresh, err := s.load()
		if err != nil {
			complaints.Do(func() { klog.ErrorS(err, "The TLS files cannot be used, so the earlier ones stay in force") })
			return last.Load(), nil
		}
		// Each connection keeps its configuration, so equal ones are shared.
		if known := last.Load(); known.ClientCAs.Equal(fresh.ClientCAs) && slices.EqualFunc(known.Certificates[0].Certificate, fresh.Certificates[0].Certificate, bytes.Equal) {
			return known, nil
		}
		last.Store(fresh)
		return fresh, nil
	}}, nil
}

func (s *serverTLS) load() (*tls.Config, error) {
	if s.certFile == "" || s.keyFile == "" {
		return nil, errors.New("TLS needs --cert-file and --key-file")
	}
	certificate, err := pemfile.KeyPair(s.certFile, s.keyFile)
	if err != nil {
		return nil, err
	}
	config := s.base.Clone()
	config.Certificates = []tls.Certificate{*certificate}
	if s.trustedCAFile != "" {
		if config.ClientCAs, err = pemfile.Authorities(s.trustedCAFile); err != nil {
			return nil, err
		}
		config.ClientAuth = tls.RequireAndVerifyClientCert
		config.VerifyConnection = s.checkClient
	}
	// gRPC's clients offer only h2. Any other then gets HTTP/1, which is how the endpoint tells them apart.
	config.NextProtos = []string{"http/1.1", "h2"}
	// A resumed session would outlive a change of authority.
	config.SessionTicketsDisabled = true
	return config, nil
}

// checkClient runs once the client's certificate is known to come from a trusted authority.
func (s *serverTLS) checkClient(state tls.ConnectionState) error {
	certificate := state.PeerCertificates[0]
	isFor := func(host string) bool { return certificate.VerifyHostname(host) == nil }
	if len(s.allowedHostnames) > 0 && !slices.ContainsFunc(s.allowedHostnames, isFor) {
		return fmt.Errorf("the certificate of %q is for no host in --client-cert-allowed-hostname", certificate.Subject.CommonName)
	}
	if s.revoked.path == "" {
		return nil
	}
	_ = s.revoked.reload() // enforce reports a bad file.
	return s.revoked.check(state)
}
