package pemfile

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
)

// Authorities returns a bundle, which must contain only certificates.
func Authorities(path string) (*x509.CertPool, error) {
	blocks, err := read(path)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	for i, block := range blocks {
		certificate, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("%s: block %d, of the type %q, is not a usable certificate: %w", path, i+1, block.Type, err)
		}
		pool.AddCert(certificate)
	}
	return pool, nil
}

// KeyPair returns a certificate, with the rest of its chain and its private key.
func KeyPair(certPath, keyPath string) (*tls.Certificate, error) {
	chain, err := read(certPath)
	if err != nil {
		return nil, err
	}
	key, err := read(keyPath)
	if err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(encode(chain), encode(key))
	if err != nil {
		return nil, fmt.Errorf("%s and %s: %w", certPath, keyPath, err)
	}
	return &pair, nil
}

func encode(blocks []*pem.Block) (text []byte) {
	for _, block := range blocks {
		text = append(text, pem.EncodeToMemory(block)...)
	}
	return text
}

// ClientConfig uses the system's authorities if caPath is empty, and shows no certificate if the other two are.
func ClientConfig(caPath, certPath, keyPath string) (config *tls.Config, err error) {
	config = &tls.Config{}
	if caPath != "" {
		if config.RootCAs, err = Authorities(caPath); err != nil {
			return nil, err
		}
	}
	if (certPath == "") != (keyPath == "") {
		return nil, errors.New("a client's certificate and its key need each other")
	}
	if certPath != "" {
		if _, err := KeyPair(certPath, keyPath); err != nil {
			return nil, err
		}
		// A command can outlast its certificate, so each connection reads the files again.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return KeyPair(certPath, keyPath) }
	}
	return config, nil
}
