package local

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

const (
	loopback     = "127.0.0.1"
	readyTimeout = 3 * time.Minute
)

// APIServer describes a kube-apiserver that listens on loopback, with RBAC.
type APIServer struct {
	Binary      string
	Credentials *Credentials
	Port        int
	LogPath     string
	// EmulatorHost is where the server finds Spanner.
	EmulatorHost string
	// Flags choose the storage. They come last, so they override the defaults.
	Flags []string
}

// SpannerFlags returns the flags that put an apiserver on database.
func SpannerFlags(database string, more ...string) []string {
	return append([]string{"--storage-backend=spanner", "--spanner-database=" + database}, more...)
}

// FreePort returns a loopback port on which nothing listens.
func FreePort(ctx context.Context) (int, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(loopback, "0"))
	if err != nil {
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}

// Start starts the server, and does not wait for it to be ready.
func (a *APIServer) Start() (*Process, error) {
	flags := append([]string{
		"--bind-address=" + loopback,
		"--secure-port=" + strconv.Itoa(a.Port),
		// The endpoint reconciler refuses to publish a loopback address.
		"--advertise-address=" + loopback,
		"--endpoint-reconciler-type=none",
		"--tls-cert-file=" + a.Credentials.CertFile,
		"--tls-private-key-file=" + a.Credentials.KeyFile,
		"--token-auth-file=" + a.Credentials.TokenFile,
		"--authorization-mode=RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + a.Credentials.ServiceAccountKeyFile,
		"--service-account-signing-key-file=" + a.Credentials.ServiceAccountKeyFile,
		"--service-cluster-ip-range=10.96.0.0/16",
		// Without it, one open watch delays the exit by a minute.
		"--shutdown-watch-termination-grace-period=2s",
	}, a.Flags...)
	cmd := exec.Command(a.Binary, flags...) // Process stops it, gracefully.
	cmd.Env = append(os.Environ(),
		"SPANNER_EMULATOR_HOST="+a.EmulatorHost,
		// A watch cache that differs from the database ends the process.
		"KUBE_WATCHCACHE_CONSISTENCY_CHECKER=true",
	)
	return StartProcess(cmd, a.LogPath)
}

// WaitReady blocks until /readyz passes. It fails as soon as process exits.
func (a *APIServer) WaitReady(ctx context.Context, process *Process) error {
	client, err := discovery.NewDiscoveryClientForConfig(a.RESTConfig())
	if err != nil {
		return err
	}
	var unready error
	err = wait.PollUntilContextTimeout(ctx, 250*time.Millisecond, readyTimeout, true, func(ctx context.Context) (bool, error) {
		select {
		case <-process.Exited():
			return false, process.Failure()
		default:
			unready = client.RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
			return unready == nil, nil
		}
	})
	if wait.Interrupted(err) && unready != nil {
		return fmt.Errorf("kube-apiserver is not ready (see %s): %w", a.LogPath, unready)
	}
	return err
}

// RESTConfig returns the administrator's client configuration, with no rate limit.
func (a *APIServer) RESTConfig() *rest.Config {
	return &rest.Config{
		Host:            "https://" + net.JoinHostPort(loopback, strconv.Itoa(a.Port)),
		BearerToken:     a.Credentials.AdminToken,
		TLSClientConfig: rest.TLSClientConfig{CAFile: a.Credentials.CertFile},
		QPS:             -1,
	}
}

// WriteKubeconfig writes the administrator's kubeconfig to path.
func (a *APIServer) WriteKubeconfig(path string) error {
	const name = "spannerstore"
	client := a.RESTConfig()
	config := clientcmdapi.NewConfig()
	config.Clusters[name] = &clientcmdapi.Cluster{Server: client.Host, CertificateAuthority: client.CAFile}
	config.AuthInfos[name] = &clientcmdapi.AuthInfo{Token: client.BearerToken}
	config.Contexts[name] = &clientcmdapi.Context{Cluster: name, AuthInfo: name}
	config.CurrentContext = name
	return clientcmd.WriteToFile(*config, path)
}
