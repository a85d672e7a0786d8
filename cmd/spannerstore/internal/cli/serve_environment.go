package cli

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"
	"k8s.io/klog/v2"
)

// etcdFlags are those that serve shares with etcd, which also takes each from a variable such as ETCD_CERT_FILE.
var etcdFlags = []string{
	"name", "listen-client-urls", "advertise-client-urls", "listen-metrics-urls", "max-request-bytes", "watch-progress-notify-interval",
	"cert-file", "key-file", "trusted-ca-file", "client-cert-auth", "client-crl-file", "client-cert-allowed-hostname",
	"cipher-suites", "tls-min-version", "tls-max-version",
}

// takeEtcdVariables sets the flags that were not given.
func takeEtcdVariables(flags *pflag.FlagSet) error {
	for _, name := range etcdFlags {
		variable := "ETCD_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
		switch value := strings.TrimSpace(os.Getenv(variable)); {
		case value == "":
		case flags.Changed(name):
			klog.InfoS("A flag overrides a variable", "flag", name, "variable", variable)
		default:
			if err := flags.Set(name, value); err != nil {
				return fmt.Errorf("%s: %w", variable, err)
			}
			klog.InfoS("A variable sets a flag", "variable", variable, "value", value)
		}
	}
	return nil
}
