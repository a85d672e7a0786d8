package replica

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"maps"
	"time"

	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/pemfile"
)

// trustInterval is how often the files are checked for a change that ends open connections.
const trustInterval = time.Second

// trust is what the files say about clients at one time.
type trust struct {
	authorities *x509.CertPool
	revoked     pemfile.Revoked
}

func (s *TLS) currentTrust() trust {
	current := trust{authorities: s.loaded.current().ClientCAs}
	if s.revoked != nil {
		current.revoked = s.revoked.current()
	}
	return current
}

func (t trust) equals(other trust) bool {
	return t.authorities.Equal(other.authorities) && maps.Equal(t.revoked, other.revoked)
}

// check judges an open connection, which the expiry of its certificate does not end.
func (t trust) check(state tls.ConnectionState) error {
	own := state.PeerCertificates[0]
	options := x509.VerifyOptions{Roots: t.authorities, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	for _, certificate := range state.PeerCertificates[1:] {
		options.Intermediates.AddCert(certificate)
	}
	if time.Now().After(own.NotAfter) {
		options.CurrentTime = own.NotAfter
	}
	chains, err := own.Verify(options)
	if err != nil {
		return fmt.Errorf("the certificate of %q is no longer trusted: %w", own.Subject.CommonName, err)
	}
	return checkRevoked(t.revoked, chains)
}

// disconnectUntrusted ends the open connections of each certificate that is revoked, or whose authority is removed, until ctx ends.
func disconnectUntrusted(ctx context.Context, current func() trust, disconnect func(check func(tls.ConnectionState) error)) {
	// Each change is applied twice, the second time for the connections that were being set up as it came.
	var last, beforeLast trust
	for pause.For(ctx, trustInterval) {
		now := current()
		if !now.equals(last) || !last.equals(beforeLast) {
			disconnect(now.check)
		}
		last, beforeLast = now, last
	}
}
