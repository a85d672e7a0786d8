package cli

import (
	"cmp"
	"errors"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
)

// passwordVariable is etcdctl's.
const passwordVariable = "ETCDCTL_PASSWORD" //nolint:gosec // It is a name.

// sourceFlags say how to reach a running etcd. They are named as etcdctl's are.
type sourceFlags etcdsource.Config

func (f *sourceFlags) add(cmd *cobra.Command, usage string) {
	flags := cmd.Flags()
	flags.StringSliceVar(&f.Endpoints, "from-etcd", nil, usage)
	flags.StringVar(&f.Security.Cacert, "cacert", "", "verify etcd's certificate with this CA bundle")
	flags.StringVar(&f.Security.Cert, "cert", "", "identify to etcd with this certificate file")
	flags.StringVar(&f.Security.Key, "key", "", "identify to etcd with this key file")
	flags.BoolVar(&f.Security.InsecureSkipVerify, "insecure-skip-tls-verify", false, "do not verify etcd's certificate")
	flags.BoolVar(&f.Security.InsecureTransport, "insecure-transport", true, "use no TLS for an address that has no scheme, unless TLS files are given")
	flags.StringVar(&f.User, "user", "", "sign in to etcd as this user, or as USER:PASSWORD")
	flags.StringVar(&f.Password, "password", "", "the user's password (default $"+passwordVariable+", which other users cannot see)")
	cmd.MarkFlagsRequiredTogether("cert", "key")
}

func (f *sourceFlags) config(prefix keyPrefix) (etcdsource.Config, error) {
	config := etcdsource.Config(*f)
	config.Prefix, config.Endpoints = prefix.String(), f.urls()
	if config.Password == "" {
		config.User, config.Password, _ = strings.Cut(config.User, ":")
	}
	config.Password = cmp.Or(config.Password, os.Getenv(passwordVariable))
	switch {
	case len(config.Endpoints) == 0:
		// An unset shell variable must not make a replica serve an empty database.
		return config, errors.New("--from-etcd is empty; give the URLs of etcd's members")
	case config.User == "" && f.Password != "", config.User != "" && config.Password == "":
		return config, errors.New("give both --user and a password, in --password or in " + passwordVariable)
	default:
		return config, nil
	}
}

func (f *sourceFlags) urls() (urls []string) {
	for _, endpoint := range f.Endpoints {
		if url := strings.TrimRight(strings.TrimSpace(endpoint), "/"); url != "" {
			urls = append(urls, url)
		}
	}
	return urls
}

// etcdctl returns a command line that runs etcdctl on the same etcd. It asks for the password.
func (f *sourceFlags) etcdctl(subcommand string) string {
	user, _, _ := strings.Cut(f.User, ":")
	words := []string{"etcdctl"}
	for _, flag := range [][2]string{
		{"--endpoints", strings.Join(f.urls(), ",")}, {"--cacert", f.Security.Cacert}, {"--cert", f.Security.Cert}, {"--key", f.Security.Key}, {"--user", user},
	} {
		if flag[1] != "" {
			words = append(words, flag[0], stored.ShellWord(flag[1]))
		}
	}
	if f.Security.InsecureSkipVerify {
		words = append(words, "--insecure-skip-tls-verify")
	}
	if !f.Security.InsecureTransport {
		words = append(words, "--insecure-transport=false")
	}
	return strings.Join(append(words, subcommand), " ")
}
