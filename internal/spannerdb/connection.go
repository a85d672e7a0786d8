package spannerdb

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"strconv"
	"strings"

	"cloud.google.com/go/spanner/omni"
	"github.com/spf13/pflag"
	"google.golang.org/api/option"

	"github.com/spannerstore/spannerstore/internal/pemfile"
)

const (
	cloudHost = "spanner.googleapis.com"
	cloudPort = "443"
	omniPort  = "15000"
)

// Connection says how to reach Spanner. Its zero value is Google's global
// endpoint, or the emulator. spannerstore.Connection documents the fields.
type Connection struct {
	Endpoint                  string
	Omni, PlainText           bool
	CAFile, CertFile, KeyFile string
}

// AddFlags adds the flags that the apiserver and the command share.
func (c *Connection) AddFlags(fs *pflag.FlagSet) {
	fs.StringVar(&c.Endpoint, "spanner-endpoint", c.Endpoint,
		"Spanner's HOST[:PORT], for a regional or private endpoint, or for Spanner Omni. (default "+cloudHost+")")
	fs.BoolVar(&c.Omni, "spanner-omni", c.Omni, "The endpoint is Spanner Omni, which is sent no Google credentials.")
	fs.BoolVar(&c.PlainText, "spanner-plain-text", c.PlainText, "Connect to Spanner Omni without TLS.")
	fs.StringVar(&c.CAFile, "spanner-ca-file", c.CAFile, "The PEM file of the authority that signed Spanner Omni's certificate. (default the system's roots)")
	fs.StringVar(&c.CertFile, "spanner-cert-file", c.CertFile, "The PEM file of a client certificate for Spanner Omni.")
	fs.StringVar(&c.KeyFile, "spanner-key-file", c.KeyFile, "The PEM file of that certificate's private key.")
}

// Validate names a setting that is malformed, or that contradicts another. It does no I/O.
func (c Connection) Validate() error {
	files := c.CAFile != "" || c.CertFile != "" || c.KeyFile != ""
	switch {
	case !c.Omni && (files || c.PlainText):
		return errors.New("TLS files and plain text are only for Spanner Omni: add --spanner-omni, or remove them")
	case c.Omni && strings.TrimSpace(c.Endpoint) == "":
		return errors.New("--spanner-omni needs --spanner-endpoint=HOST:PORT")
	case c.PlainText && files:
		return errors.New("--spanner-plain-text cannot be used with TLS files: remove one or the other")
	case (c.CertFile == "") != (c.KeyFile == ""):
		return errors.New("--spanner-cert-file and --spanner-key-file need each other")
	}
	_, err := c.address()
	return err
}

// address returns the endpoint as HOST:PORT, or nothing for the default. It
// accepts a URL too, which is how Google's pages and gcloud write endpoints.
func (c Connection) address() (string, error) {
	text := strings.TrimSpace(c.Endpoint)
	if text == "" {
		return "", nil
	}
	if !strings.Contains(text, "://") {
		text = "//" + text
	}
	malformed := fmt.Errorf("malformed Spanner endpoint %q: write it as HOST or HOST:PORT", c.Endpoint)
	parsed, err := url.Parse(text)
	if err != nil || parsed.Hostname() == "" || parsed.User != nil || strings.Trim(parsed.RequestURI(), "/") != "" {
		return "", malformed
	}
	port := cmp.Or(parsed.Port(), cloudPort)
	if c.Omni {
		port = cmp.Or(parsed.Port(), omniPort)
	}
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return "", malformed
	}
	switch {
	case parsed.Scheme == "http" && !c.PlainText:
		return "", fmt.Errorf("the Spanner endpoint %s has no TLS: add --spanner-omni and --spanner-plain-text, "+
			"or name an emulator in SPANNER_EMULATOR_HOST", text)
	case parsed.Scheme == "https" && c.PlainText:
		return "", fmt.Errorf("the Spanner endpoint %s has TLS: remove --spanner-plain-text", text)
	case parsed.Scheme != "" && parsed.Scheme != "http" && parsed.Scheme != "https":
		return "", malformed
	}
	return net.JoinHostPort(parsed.Hostname(), port), nil
}

// String returns the address that clients dial, for messages.
func (c Connection) String() string {
	address, _ := c.address() // A malformed one is never dialled.
	return cmp.Or(address, os.Getenv("SPANNER_EMULATOR_HOST"), net.JoinHostPort(cloudHost, cloudPort))
}

// clientOptions returns the options of a client: the connection's, then the caller's own, which win.
func (c Connection) clientOptions(own []option.ClientOption) ([]option.ClientOption, error) {
	if err := c.Validate(); err != nil {
		return nil, err
	}
	var options []option.ClientOption
	if address, _ := c.address(); address != "" {
		options = append(options, option.WithEndpoint(address))
	}
	if c.Omni {
		transport, err := c.omniTransport()
		if err != nil {
			return nil, fmt.Errorf("reading the TLS files for Spanner Omni: %w", err)
		}
		options = append(options, transport...)
		options = append(options, option.WithoutAuthentication())
	}
	return append(options, own...), nil
}

// omniTransport refuses a file that would lose a block, since Spanner's client insists on reading the files itself.
func (c Connection) omniTransport() ([]option.ClientOption, error) {
	if _, err := pemfile.ClientConfig(c.CAFile, c.CertFile, c.KeyFile); err != nil {
		return nil, err
	}
	for _, path := range []string{c.CAFile, c.CertFile, c.KeyFile} {
		if path == "" {
			continue
		}
		if err := pemfile.CheckTidy(path); err != nil {
			return nil, err
		}
	}
	return omni.ConnectionOptions(c.PlainText, c.CAFile, c.CertFile, c.KeyFile)
}
