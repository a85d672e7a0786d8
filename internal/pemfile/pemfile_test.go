package pemfile_test

import (
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/spannerstore/spannerstore/internal/pemfile"
	"github.com/spannerstore/spannerstore/internal/testkit/certs"
)

func newAuthority() (text, der string) {
	block := &pem.Block{Type: "CERTIFICATE", Bytes: certs.NewAuthority().Issue("a").Leaf.Raw}
	return string(pem.EncodeToMemory(block)), string(block.Bytes)
}

func saved(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "ca.crt")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func inUTF16(t *testing.T, text string) string {
	encoded, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	require.NoError(t, err)
	return encoded
}

func TestBundleIsTheSameHoweverItWasSaved(t *testing.T) {
	a, _ := newAuthority()
	b, _ := newAuthority()
	want, err := pemfile.Authorities(saved(t, a+b))
	require.NoError(t, err)
	for name, text := range map[string]string{
		"byte order marks":            "\ufeff" + a + "\ufeff" + b,
		"no newlines":                 strings.TrimSpace(a) + strings.TrimSpace(b),
		"a mark and no newline":       strings.TrimSpace(a) + "\ufeff" + b,
		"a comment and no newline":    strings.TrimSpace(a) + "# The second\n" + b,
		"a comment in Latin-1":        "# Soci\xe9t\xe9\n" + a + b,
		"Windows' line ends":          strings.ReplaceAll(a+b, "\n", "\r\n"),
		"carriage returns alone":      strings.ReplaceAll(a+b, "\n", "\r"),
		"indented, as in YAML":        a + "  " + strings.ReplaceAll(b, "\n", "\n  "),
		"UTF-16":                      inUTF16(t, a+b),
		"two files in UTF-16, joined": inUTF16(t, a) + inUTF16(t, b),
	} {
		got, err := pemfile.Authorities(saved(t, text))
		require.NoError(t, err, name)
		require.True(t, want.Equal(got), name)
	}
}

func TestBundleThatWouldLoseAnAuthorityIsRefusedByName(t *testing.T) {
	a, _ := newAuthority()
	b, der := newAuthority()
	const oneLost = "only 1 of its 2 blocks"
	for name, test := range map[string]struct{ text, cause string }{
		"empty":            {"", "not in PEM"},
		"DER":              {der, "not in PEM"},
		"DER after PEM":    {a + der, "binary data"},
		"no end":           {a + b[:200], oneLost},
		"no beginning":     {a[100:] + b, oneLost},
		"commented out":    {"# " + a + b, oneLost},
		"a stray letter":   {a + b[:100] + "!" + b[100:], oneLost},
		"UTF-16 and UTF-8": {inUTF16(t, a) + b, oneLost},
		"UTF-8 and UTF-16": {a + inUTF16(t, b), oneLost},
		"a line lost":      {a + b[:93] + b[158:], `block 2, of the type "CERTIFICATE", is not a usable certificate`},
	} {
		path := saved(t, test.text)
		_, err := pemfile.Authorities(path)
		require.ErrorContains(t, err, test.cause, name)
		require.ErrorContains(t, err, path, name)
	}
}
