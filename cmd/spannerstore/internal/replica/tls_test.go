package replica

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/pemfile"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/certs"
)

func TestFilesAreLoadedOnlyWhenTheyChangeAndCanBeUsed(t *testing.T) {
	path, loads := filepath.Join(t.TempDir(), "file"), 0
	write := func(text string) { require.NoError(t, os.WriteFile(path, []byte(text), 0o600)) }
	write("first")
	file, err := newReloaded(func() (string, error) {
		loads++
		text, err := os.ReadFile(path)
		if len(text) == 0 {
			return "", errors.Join(err, errors.New("it is empty"))
		}
		return string(text), nil
	}, path)
	require.NoError(t, err)
	require.Equal(t, "first", file.current())
	require.Equal(t, 1, loads)

	write("")
	require.Equal(t, "first", file.current())
	require.NoError(t, os.Remove(path))
	require.Equal(t, "first", file.current())
	write("second")
	require.Equal(t, "second", file.current())
}

func TestANewListOfRevocationsIsAppliedTwice(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		current := func() trust { return trust{revoked: pemfile.Revoked{{}: true}} }
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		applied := 0
		disconnectUntrusted(ctx, current, func(func(tls.ConnectionState) error) { applied++ })
		require.Equal(t, 2, applied)
	})
}

func TestOpenConnectionOutlastsItsCertificateButNotItsAuthority(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		authority, other := certs.NewAuthority(), certs.NewAuthority()
		certificate, err := x509.ParseCertificate(authority.Issue("blue").Certificate[0])
		require.NoError(t, err)
		open := tls.ConnectionState{PeerCertificates: []*x509.Certificate{certificate}}
		for range 2 {
			require.NoError(t, trust{authorities: authority.Config("server").RootCAs}.check(open))
			require.ErrorContains(t, trust{authorities: other.Config("server").RootCAs}.check(open), "no longer trusted")
			time.Sleep(time.Until(certificate.NotAfter) + time.Hour)
		}
	})
}
