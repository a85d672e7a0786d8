package cli

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/pemfile"
)

// revocationPoll is how long a revoked certificate can keep its open connections.
const revocationPoll = time.Second

// revocations is the file that --client-crl-file names. It is safe for concurrent use.
type revocations struct {
	path string

	mu sync.Mutex
	// text is the last content that could be used, and revoked what it lists.
	text    []byte
	revoked map[certificateID]bool
}

type certificateID struct{ issuer, serial string }

// reload keeps the last list if the file cannot be used.
func (r *revocations) reload() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	text, err := os.ReadFile(r.path)
	if err != nil {
		return fmt.Errorf("--client-crl-file: %w", err)
	}
	if r.revoked != nil && bytes.Equal(text, r.text) {
		return nil
	}
	revoked, err := parseRevocations(text)
	if err != nil {
		return fmt.Errorf("--client-crl-file: %s is not a list of revoked certificates, in PEM or DER: %w", r.path, err)
	}
	r.text, r.revoked = text, revoked
	klog.InfoS("Read the revoked certificates", "file", r.path, "count", len(revoked))
	return nil
}

// parseRevocations takes one list in DER, or any number in PEM.
func parseRevocations(text []byte) (map[certificateID]bool, error) {
	const listType = "X509 CRL"
	blocks, err := pemfile.Decode(text)
	if errors.Is(err, pemfile.ErrNotPEM) {
		blocks = []*pem.Block{{Type: listType, Bytes: text}}
	} else if err != nil {
		return nil, err
	}
	revoked := map[certificateID]bool{}
	for _, block := range blocks {
		if block.Type != listType {
			return nil, fmt.Errorf("it holds a %s", block.Type)
		}
		list, err := x509.ParseDERCRL(block.Bytes) //nolint:staticcheck // Its successor refuses version 1, which `openssl ca -gencrl` can write.
		if err != nil {
			return nil, err
		}
		var issuer pkix.Name
		issuer.FillFromRDNSequence(&list.TBSCertList.Issuer)
		for _, entry := range list.TBSCertList.RevokedCertificates {
			revoked[certificateID{issuer.String(), entry.SerialNumber.String()}] = true
		}
	}
	return revoked, nil
}

// check refuses a client whose certificate, or one that vouches for it, has been revoked.
func (r *revocations) check(state tls.ConnectionState) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, chain := range state.VerifiedChains {
		for _, certificate := range chain {
			if r.revoked[certificateID{certificate.Issuer.String(), certificate.SerialNumber.String()}] {
				return fmt.Errorf("the certificate of %q, with the serial number %X, has been revoked", certificate.Subject.CommonName, certificate.SerialNumber)
			}
		}
	}
	return nil
}

func (r *revocations) current() []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.text
}

// enforce ends the open connections of each certificate that is revoked, until ctx ends.
func (r *revocations) enforce(ctx context.Context, disconnect func(check func(tls.ConnectionState) error)) {
	complaints := rate.Sometimes{Interval: time.Minute}
	// A list is enforced twice, for the connections that were being set up as it changed.
	for last, rounds := r.current(), 0; pause.For(ctx, revocationPoll); {
		if err := r.reload(); err != nil {
			complaints.Do(func() { klog.ErrorS(err, "The earlier list of revoked certificates stays in force") })
		}
		if now := r.current(); !bytes.Equal(now, last) {
			last, rounds = now, 2
		}
		if rounds > 0 {
			rounds--
			disconnect(r.check)
		}
	}
}
