package replica

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"

	"go.etcd.io/etcd/client/pkg/v3/tlsutil"
	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/pemfile"
)

// TLS is etcd's flags for TLS with clients.
type TLS struct {
	CertFile, KeyFile, TrustedCAFile, CRLFile string
	ClientCertAuth                            bool
	AllowedHostnames, CipherSuites            []string
	MinVersion, MaxVersion                    string

	// prepare sets base, which has the suites and the versions, and revoked if there is a CRLFile.
	base    tls.Config
	revoked *reloaded[pemfile.Revoked]
	// loaded is nil until a listener needs TLS.
	loaded *reloaded[*tls.Config]
}

func (s *TLS) prepare() (err error) {
	if s.TrustedCAFile == "" && (s.ClientCertAuth || s.CRLFile != "" || len(s.AllowedHostnames) > 0) {
		// The system's roots would let in anyone with a public certificate.
		return errors.New("--client-cert-auth, --client-crl-file and --client-cert-allowed-hostname need --trusted-ca-file")
	}
	// To Go, an empty list means no suites, and only nil means the default.
	if len(s.CipherSuites) > 0 {
		if s.base.CipherSuites, err = tlsutil.GetCipherSuites(s.CipherSuites); err != nil {
			return fmt.Errorf("--cipher-suites: %w", err)
		}
	}
	if s.base.MinVersion, err = tlsutil.GetTLSVersion(s.MinVersion); err != nil {
		return fmt.Errorf("--tls-min-version: %w", err)
	}
	if s.base.MaxVersion, err = tlsutil.GetTLSVersion(s.MaxVersion); err != nil {
		return fmt.Errorf("--tls-max-version: %w", err)
	}
	if s.base.MaxVersion != 0 && s.base.MaxVersion < s.base.MinVersion {
		return errors.New("--tls-max-version is below --tls-min-version")
	}
	if s.CRLFile != "" {
		s.revoked, err = newReloaded(s.loadRevoked, s.CRLFile)
	}
	return err
}

// config returns a configuration that reads the files again for each connection, the authority's too.
func (s *TLS) config() (*tls.Config, error) {
	if s.CertFile == "" || s.KeyFile == "" {
		return nil, errors.New("TLS needs --cert-file and --key-file")
	}
	if s.loaded == nil {
		loaded, err := newReloaded(s.load, s.CertFile, s.KeyFile, s.TrustedCAFile)
		if err != nil {
			return nil, err
		}
		s.loaded = loaded
	}
	return &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return s.loaded.current(), nil }}, nil
}

func (s *TLS) load() (*tls.Config, error) {
	certificate, err := pemfile.KeyPair(s.CertFile, s.KeyFile)
	if err != nil {
		return nil, err
	}
	config := s.base.Clone()
	config.Certificates = []tls.Certificate{*certificate}
	if s.TrustedCAFile != "" {
		if config.ClientCAs, err = pemfile.Authorities(s.TrustedCAFile); err != nil {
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
func (s *TLS) checkClient(state tls.ConnectionState) error {
	certificate := state.PeerCertificates[0]
	isFor := func(host string) bool { return certificate.VerifyHostname(host) == nil }
	if len(s.AllowedHostnames) > 0 && !slices.ContainsFunc(s.AllowedHostnames, isFor) {
		return fmt.Errorf("the certificate of %q is for no host in --client-cert-allowed-hostname", certificate.Subject.CommonName)
	}
	if s.revoked == nil {
		return nil
	}
	return checkRevoked(s.revoked.current(), state.VerifiedChains)
}

func (s *TLS) loadRevoked() (pemfile.Revoked, error) {
	revoked, err := pemfile.ReadRevoked(s.CRLFile)
	if err != nil {
		return nil, fmt.Errorf("--client-crl-file: %w", err)
	}
	klog.InfoS("Read the revoked certificates", "file", s.CRLFile, "count", len(revoked))
	return revoked, nil
}

// checkRevoked refuses a client whose certificate, or an authority above it, has been revoked.
func checkRevoked(revoked pemfile.Revoked, chains [][]*x509.Certificate) error {
	for _, certificate := range slices.Concat(chains...) {
		if revoked.Contains(certificate) {
			return fmt.Errorf("the certificate of %q, with the serial number %X, has been revoked", certificate.Subject.CommonName, certificate.SerialNumber)
		}
	}
	return nil
}
