// Package certs is a certificate authority for tests.
package certs

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"time"

	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
)

// Authority signs certificates that serve for a client and for a server on loopback.
type Authority struct{ own tls.Certificate }

// NewAuthority returns an authority that nobody trusts yet.
func NewAuthority() *Authority {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "test authority"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	return &Authority{sign(template, nil)}
}

// Issue returns a certificate with a common name.
func (a *Authority) Issue(name string) tls.Certificate {
	return sign(&x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}, &a.own)
}

// Config has a new certificate, and requires the other side's to be from this authority too.
func (a *Authority) Config(name string) *tls.Config {
	pool := x509.NewCertPool()
	pool.AddCert(a.own.Leaf)
	return &tls.Config{Certificates: []tls.Certificate{a.Issue(name)}, RootCAs: pool, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert}
}

// Files are the paths of PEM files.
type Files struct{ CA, Cert, Key string }

// Write puts the authority's certificate and a new one with its key into dir, over any with that name.
func (a *Authority) Write(dir, name string) (Files, error) {
	issued, base := a.Issue(name), filepath.Join(dir, name)
	files := Files{CA: base + "-ca.crt", Cert: base + ".crt", Key: base + ".key"}
	for path, block := range map[string]*pem.Block{
		files.CA:   {Type: "CERTIFICATE", Bytes: a.own.Leaf.Raw},
		files.Cert: {Type: "CERTIFICATE", Bytes: issued.Leaf.Raw},
		files.Key:  {Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(issued.PrivateKey))},
	} {
		if err := os.WriteFile(path, pem.EncodeToMemory(block), 0o600); err != nil {
			return Files{}, err
		}
	}
	return files, nil
}

// ServerFlags make `spannerstore serve` use the files, and require client certificates.
func (f Files) ServerFlags() []string {
	return []string{"--cert-file=" + f.Cert, "--key-file=" + f.Key, "--trusted-ca-file=" + f.CA, "--client-cert-auth"}
}

// sign makes a certificate that signs itself if parent is nil.
func sign(template *x509.Certificate, parent *tls.Certificate) tls.Certificate {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	if parent == nil {
		parent = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	der := must(x509.CreateCertificate(rand.Reader, template, parent.Leaf, key.Public(), parent.PrivateKey))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: must(x509.ParseCertificate(der))}
}

// must is for calls that fail only on malformed input.
func must[T any](result T, err error) T {
	utilruntime.Must(err)
	return result
}
