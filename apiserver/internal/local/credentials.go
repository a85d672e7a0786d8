package local

import (
	"crypto/rand"
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"

	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

// Credentials are a serving certificate for loopback, a key that signs service
// account tokens, and an administrator's token. Any number of apiservers can
// share them.
type Credentials struct {
	CertFile              string // the certificate, then the CA that signed it
	CAFile                string
	KeyFile               string
	ServiceAccountKeyFile string
	TokenFile             string
	AdminToken            string
}

// NewCredentials generates credentials and writes them into dir.
func NewCredentials(dir string) (*Credentials, error) {
	c := &Credentials{
		CertFile:              filepath.Join(dir, "apiserver.crt"),
		CAFile:                filepath.Join(dir, "ca.crt"),
		KeyFile:               filepath.Join(dir, "apiserver.key"),
		ServiceAccountKeyFile: filepath.Join(dir, "service-account.key"),
		TokenFile:             filepath.Join(dir, "tokens.csv"),
		AdminToken:            rand.Text(),
	}
	certificate, key, err := cert.GenerateSelfSignedCertKey(loopback, nil, []string{"localhost"})
	if err != nil {
		return nil, err
	}
	_, authority := pem.Decode(certificate)
	serviceAccountKey, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return nil, err
	}
	for path, content := range map[string][]byte{
		c.CertFile:              certificate,
		c.CAFile:                authority,
		c.KeyFile:               key,
		c.ServiceAccountKeyFile: serviceAccountKey,
		c.TokenFile:             fmt.Appendf(nil, "%s,admin,admin,system:masters\n", c.AdminToken),
	} {
		if err := os.WriteFile(path, content, 0o600); err != nil {
			return nil, err
		}
	}
	return c, nil
}
