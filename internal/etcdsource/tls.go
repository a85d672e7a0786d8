package etcdsource

import (
	"crypto/tls"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/spannerstore/spannerstore/internal/pemfile"
)

// tlsConfig takes etcdctl's settings, and returns nil if they ask for no TLS. etcd's own loader can lose part of a file.
func tlsConfig(security clientv3.SecureConfig) (*tls.Config, error) {
	if security == (clientv3.SecureConfig{InsecureTransport: true}) {
		return nil, nil
	}
	config, err := pemfile.ClientConfig(security.Cacert, security.Cert, security.Key)
	if err != nil {
		return nil, err
	}
	config.ServerName = security.ServerName
	config.InsecureSkipVerify = security.InsecureSkipVerify
	return config, nil
}
