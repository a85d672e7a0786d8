package cli

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/spf13/pflag"
	"go.etcd.io/etcd/client/pkg/v3/tlsutil"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	"golang.org/x/time/rate"
	"k8s.io/klog/v2"
)

// serverTLS is etcd's flags for TLS with clients.
type serverTLS struct {
	info                   transport.TLSInfo
	cipherSuites           []string
	minVersion, maxVersion string
	// revoked has no path without the flag.
	revoked revocations
}

func (s *serverTLS) addFlags(flags *pflag.FlagSet) {
	flags.StringVar(&s.info.CertFile, "cert-file", "", "the server's certificate, for https")
	flags.StringVar(&s.info.KeyFile, "key-file", "", "the server's private key")
	flags.StringVar(&s.info.TrustedCAFile, "trusted-ca-file", "", "the authority that every https client's certificate must come from")
	flags.BoolVar(&s.info.ClientCertAuth, "client-cert-auth", false, "require client certificates, as --trusted-ca-file does")
	flags.StringVar(&s.revoked.path, "client-crl-file", "", "a list of revoked client certificates, in PEM or DER")
	flags.StringSliceVar(&s.info.AllowedHostnames, "client-cert-allowed-hostname", nil, "accept only client certificates for one of these hosts")
	flags.StringSliceVar(&s.cipherSuites, "cipher-suites", nil, "the cipher suites for TLS 1.2 (default Go's)")
	flags.StringVar(&s.minVersion, "tls-min-version", string(tlsutil.TLSVersion12), "TLS1.2 or TLS1.3")
	flags.StringVar(&s.maxVersion, "tls-max-version", "", "TLS1.2 or TLS1.3 (default the latest)")
}

func (s *serverTLS) validate() (err error) {
	if s.info.TrustedCAFile == "" && (s.info.ClientCertAuth || s.revoked.path != "" || len(s.info.AllowedHostnames) > 0) {
		// The system's roots would vouch for anyone with a public certificate.
		return errors.New("--client-cert-auth, --client-crl-file and --client-cert-allowed-hostname need --trusted-ca-file")
	}
	if s.info.CipherSuites, err = tlsutil.GetCipherSuites(s.cipherSuites); err != nil {
		return fmt.Errorf("--cipher-suites: %w", err)
	}
	if s.info.MinVersion, err = tlsutil.GetTLSVersion(s.minVersion); err != nil {
		return fmt.Errorf("--tls-min-version: %w", err)
	}
	if s.info.MaxVersion, err = tlsutil.GetTLSVersion(s.maxVersion); err != nil {
		return fmt.Errorf("--tls-max-version: %w", err)
	}
	if s.info.MaxVersion != 0 && s.info.MaxVersion < s.info.MinVersion {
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
	if s.info.CertFile == "" || s.info.KeyFile == "" {
		return nil, errors.New("TLS needs --cert-file and --key-file")
	}
	config, err := s.info.ServerConfig()
	if err != nil {
		return nil, err
	}
	if config.ClientCAs.Equal(x509.NewCertPool()) {
		return nil, fmt.Errorf("%s holds no certificate", s.info.TrustedCAFile)
	}
	certificate, err := tls.LoadX509KeyPair(s.info.CertFile, s.info.KeyFile)
	if err != nil {
		return nil, err
	}
	config.Certificates, config.GetCertificate = []tls.Certificate{certificate}, nil
	if s.revoked.path != "" {
		config.VerifyConnection = func(state tls.ConnectionState) error {
			_ = s.revoked.reload() // enforce reports a bad file.
			return s.revoked.check(state)
		}
	}
	// gRPC's clients offer only h2. Any other then gets HTTP/1, which is how the endpoint tells them apart.
	config.NextProtos = []string{"http/1.1", "h2"}
	// A resumed session would skip the checks above.
	config.SessionTicketsDisabled = true
	return config, nil
}
