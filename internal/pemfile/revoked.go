package pemfile

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
)

// Revoked is a set of revoked certificates.
type Revoked map[certificateID]bool

type certificateID struct{ issuer, serial string }

// Contains reports whether a certificate has been revoked.
func (r Revoked) Contains(certificate *x509.Certificate) bool {
	return r[certificateID{certificate.Issuer.String(), certificate.SerialNumber.String()}]
}

// ReadRevoked takes one list in DER, or any number in PEM.
func ReadRevoked(path string) (Revoked, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	revoked, err := parseRevoked(content)
	if err != nil {
		return nil, fmt.Errorf("%s is not a list of revoked certificates, in PEM or DER: %w", path, err)
	}
	return revoked, nil
}

func parseRevoked(content []byte) (Revoked, error) {
	const listType = "X509 CRL"
	blocks, err := decode(content)
	if errors.Is(err, errNotPEM) {
		blocks = []*pem.Block{{Type: listType, Bytes: content}}
	} else if err != nil {
		return nil, err
	}
	revoked := Revoked{}
	for _, block := range blocks {
		if block.Type != listType {
			return nil, fmt.Errorf("it contains a %s", block.Type)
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
